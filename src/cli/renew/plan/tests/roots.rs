//! Which roots come and go.

use crate::cli::renew::plan::action::{Action, Need, Problem};
use crate::cli::renew::plan::facts::{Condition, FileState, Survey};
use crate::cli::renew::plan::memory::Pause;
use crate::cli::renew::plan::tests::scene::{
    NEW, OLD, Scene, at, id, intermediate, issuer, leaf, rest_until, root, serving, silent, timeout,
};
use crate::hashicorp::vault::anchors::{Ca, Issuer, TrustLevel};

/// The roots that are written next, if any are.
fn written(scene: &Scene) -> Option<Vec<Ca>> {
    scene.plan().new_work.into_iter().find_map(|action| match action {
        Action::Install { roots, .. } => Some(roots),
        _ => None,
    })
}

/// The leaf has moved to the new root, Vault has dropped the old one, and nobody serves it.
fn after_rotation() -> Scene {
    let mut scene = Scene::at(100.0).with_new_issuer();
    *scene.leaf() = leaf(10, NEW, at(0.0));
    scene.poll().issuers.remove(0);
    scene.seen.survey = Some(Survey { at: at(100.0), anchors: vec![Some(vec![root(NEW)])] });
    scene
}

#[test]
fn a_dropped_root_stays_while_somebody_needs_it_or_might() {
    type Change = fn(&mut Scene);
    let cases: [(Change, _); 8] = [
        (|it| it.leaf().anchors = vec![root(OLD)], Need::OurLeaf),
        (
            |it| {
                it.write(|_| {});
                it.seen.confirmed.as_mut().unwrap().leaf = Some(leaf(9, OLD, at(0.0)));
            },
            Need::OurLeaf,
        ),
        (
            |it| {
                let under_old = Issuer {
                    anchors: vec![intermediate(5), root(OLD)],
                    ..issuer(&[intermediate(5)], false)
                };
                it.poll().issuers.push(under_old);
            },
            Need::Issuer,
        ),
        (|it| it.look(&[serving(&leaf(9, OLD, at(0.0)), Condition::Working)]), Need::Listener(0)),
        (|it| it.look(&[silent()]), Need::SilentListener),
        (|it| it.spec.listeners = vec![id(0)], Need::SilentListener),
        (
            |it| it.seen.survey.as_mut().unwrap().anchors.push(Some(vec![root(OLD)])),
            Need::Server(1),
        ),
        (|it| it.seen.survey.as_mut().unwrap().anchors.push(None), Need::SilentServer(1)),
    ];
    assert_eq!(written(&after_rotation()), Some(vec![root(NEW)]));
    for (change, need) in cases {
        let mut scene = after_rotation();
        change(&mut scene);
        assert_eq!((written(&scene), scene.plan().kept_roots), (None, vec![(id(OLD), need)]));
    }
}

#[test]
fn a_chain_that_another_root_also_carries_needs_neither() {
    let mut scene = after_rotation();
    scene.leaf().anchors.push(root(OLD));
    let listener = serving(scene.leaf(), Condition::Working);
    scene.look(&[listener]);
    assert_eq!(written(&scene), Some(vec![root(NEW)]));
}

#[test]
fn a_root_leaves_only_after_a_fresh_survey_which_a_new_root_does_not_wait_for() {
    let mut scene = after_rotation();
    scene.now = at(105.0);
    assert_eq!(scene.plan().new_work, [Action::Survey]);
    scene.seen.survey = Some(Survey { at: at(50.0), anchors: vec![None] });
    assert_eq!(scene.plan().action, rest_until(110.0));
    scene.poll().extra_roots = Some(vec![root(7)]);
    assert_eq!(written(&scene), Some(vec![root(OLD), root(NEW), root(7)]));
    scene.poll().extra_roots = Some(vec![root(0)]);
    assert_eq!(written(&scene), Some(vec![root(0), root(OLD), root(NEW)]));
    let mut scene = after_rotation();
    scene.seen.survey = None;
    assert_eq!(scene.plan().new_work, [Action::Survey]);
}

#[test]
fn a_root_that_is_foreign_or_in_the_further_cas_stays_until_it_expires() {
    let mut scene = after_rotation();
    scene.poll().extra_roots = Some(vec![root(OLD)]);
    assert_eq!(written(&scene), None);
    let mut scene = after_rotation();
    scene.seen.current.own_roots.clear();
    assert_eq!(written(&scene), None);
    scene.seen.current.roots[0].not_after = at(100.0).into();
    assert_eq!(written(&scene), Some(vec![root(NEW)]));
}

#[test]
fn a_root_becomes_ours_when_we_add_it_or_vault_has_it() {
    let mut scene = Scene::at(4300.0);
    scene.seen.current.roots.extend([root(7), root(8)]);
    scene.seen.current.own_roots = vec![id(8)];
    scene.poll().list_error = Some(timeout());
    scene.poll().issuers[0].is_in_use = false;
    scene.offer(NEW, &[]);
    let Action::Install { own_roots, .. } = scene.plan().action else { panic!() };
    assert_eq!(own_roots, [id(OLD), id(NEW), id(8)]);
}

#[test]
fn a_damaged_ca_file_is_mended_even_in_a_pause() {
    let mut scene = Scene::at(10.0);
    let since = at(0.0);
    let until = at(30.0);
    scene.poll().extra_roots = Some(vec![root(7)]);
    let roots = vec![id(OLD), id(7)];
    scene.memory.stored.pauses.push(Pause { leaf_kind: id(OLD), roots, since, until });
    assert_eq!((written(&scene), scene.plan().problems), (None, vec![Problem::RootsPaused(until)]));
    scene.seen.current.ca_file = FileState::Unusable;
    assert_eq!(written(&scene), Some(vec![root(OLD), root(7)]));
}

/// A first certificate from the intermediate 5, which is under the root 6.
fn first_roots(change: fn(&mut Scene)) -> Vec<u64> {
    let chain = [intermediate(5), root(6)];
    let mut scene = Scene::at(10.0);
    scene.seen.current.leaf = None;
    scene.seen.current.roots.clear();
    scene.seen.current.own_roots.clear();
    scene.seen.current.ca_file = FileState::Missing;
    scene.poll().issuers =
        vec![issuer(&chain, true), Issuer { can_sign: false, ..issuer(&chain[1..], false) }];
    let candidate = scene.offer(5, &[]);
    candidate.issuer = issuer(&chain, true);
    candidate.leaf.anchors = chain.into();
    change(&mut scene);
    let roots = written(&scene).unwrap();
    (0..10).filter(|number| roots.iter().any(|root| root.id == id(*number))).collect()
}

#[test]
fn trust_is_as_narrow_as_it_was_found_or_may_have_been() {
    assert_eq!(first_roots(|_| {}), [6]);
    assert_eq!(first_roots(|it| it.seen.current.roots = vec![root(9)]), [6, 9]);
    assert_eq!(first_roots(|it| it.spec.trust = Some(TrustLevel::Issuer)), [5]);
    assert_eq!(first_roots(|it| it.seen.current.roots = vec![intermediate(5)]), [5]);
    assert_eq!(first_roots(|it| it.seen.current.roots = vec![intermediate(4)]), [4, 5]);
    assert_eq!(first_roots(|it| it.poll().extra_roots = Some(vec![intermediate(5)])), [5]);
    assert_eq!(first_roots(|it| it.poll().extra_roots = None), [5]);
    assert_eq!(first_roots(|it| it.seen.current.ca_file = FileState::Unusable), [5]);
    let was_wide = |it: &mut Scene| {
        it.seen.current.ca_file = FileState::Unusable;
        it.seen.current.own_roots = vec![id(6)];
    };
    assert_eq!(first_roots(was_wide), [6]);
    let was_narrow = |it: &mut Scene| {
        it.seen.current.ca_file = FileState::Unusable;
        it.seen.current.own_roots = vec![id(5)];
    };
    assert_eq!(first_roots(was_narrow), [5]);
    let widened = |it: &mut Scene| {
        it.seen.current.roots = vec![intermediate(5)];
        it.spec.trust = Some(TrustLevel::Root);
    };
    assert_eq!(first_roots(widened), [5, 6]);
}

#[test]
fn narrow_trust_takes_a_further_intermediate_but_no_root_or_keyless_ca() {
    let more = |it: &mut Scene| {
        it.seen.current.roots = vec![intermediate(5)];
        it.poll().issuers.extend([
            issuer(&[intermediate(3), root(6)], false),
            issuer(&[root(7)], false),
            Issuer { can_sign: false, ..issuer(&[intermediate(8), root(7)], false) },
        ]);
    };
    assert_eq!(first_roots(more), [3, 5]);
}

#[test]
fn a_cross_signed_root_is_added_though_its_leaves_are_trusted_already() {
    let mut scene = Scene::at(10.0);
    let cross_signed =
        Issuer { tops: vec![root(NEW), root(OLD)], ..issuer(&[root(NEW), root(OLD)], false) };
    scene.poll().issuers.push(cross_signed);
    assert_eq!(written(&scene), Some(vec![root(OLD), root(NEW)]));
}

#[test]
fn a_mount_that_we_know_nothing_of_changes_no_root_until_it_has_signed() {
    let mut scene = Scene::at(10.0);
    scene.poll().issuers = vec![issuer(&[root(NEW)], true)];
    assert_eq!((written(&scene), scene.plan().kept_roots), (None, vec![]));
    scene.offer(NEW, &[]);
    assert_eq!(written(&scene), Some(vec![root(OLD), root(NEW)]));

    let mut scene = Scene::at(10.0);
    scene.seen.current.roots.clear();
    scene.seen.current.ca_file = FileState::Missing;
    assert_eq!(written(&scene), Some(vec![root(OLD)]), "it has signed the leaf in use");
}

#[test]
fn an_intermediate_stands_in_for_its_root_unless_it_is_brand_new_or_the_trust_was_never_seen_wide()
{
    let install = |is_brand_new, is_in_use: bool, has_leaf: bool| {
        let mut scene = Scene::at(100.0);
        scene.poll().issuers[0].is_in_use = !is_in_use;
        scene.poll().issuers.push(Issuer { is_brand_new, ..issuer(&[intermediate(5)], is_in_use) });
        if !has_leaf {
            scene.seen.current.leaf = None;
            let candidate = scene.offer(5, &[]);
            candidate.leaf.anchors = vec![intermediate(5)];
            candidate.issuer = issuer(&[intermediate(5)], true);
        }
        match scene.plan().action {
            Action::Install { stand_ins, .. } => Some(stand_ins),
            _ => None,
        }
    };
    assert_eq!(install(false, false, true), Some(vec![id(5)]));
    assert_eq!(install(true, true, true), Some(vec![id(5)]));
    assert_eq!(install(true, false, true), None);
    assert_eq!(install(false, true, false), Some(vec![]));
}

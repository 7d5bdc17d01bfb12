//! Why a leaf is issued, and when it is held back.

use crate::cli::renew::plan::action::{Action, Hold, LeafSource, Outcome, Problem, Reason};
use crate::cli::renew::plan::facts::Acceptance::{Accepts, Refuses, Unknown};
use crate::cli::renew::plan::facts::{Condition, FileState, RoleAccess, RoleState, Slot};
use crate::cli::renew::plan::memory::Pause;
use crate::cli::renew::plan::planner::State;
use crate::cli::renew::plan::tests::scene::{
    NEW, OLD, Scene, at, block_until, id, intermediate, issuer, rest_until, root, serving, silent,
};

fn reason(scene: &Scene) -> Option<Reason> {
    match scene.plan().action {
        Action::Issue { slot: Slot::Preferred, reason, .. } => Some(reason),
        _ => None,
    }
}

/// `None` if the candidate is written.
fn hold(scene: &Scene) -> Option<Hold> {
    let plan = scene.plan();
    let hold = plan.problems.iter().find_map(|problem| match problem {
        Problem::Held(Slot::Preferred, hold) => Some(*hold),
        _ => None,
    });
    let is_written =
        |action: &Action| matches!(action, Action::Install { leaf: LeafSource::Candidate(_), .. });
    assert_eq!(hold.is_none(), plan.new_work.iter().any(is_written), "{plan:?}");
    assert_eq!(hold.is_some(), plan.held_slots().eq([Slot::Preferred]));
    hold
}

#[test]
fn each_difference_is_a_reason_to_issue() {
    type Change = fn(&mut Scene);
    let cases: [(Change, _); 10] = [
        (|_| {}, None),
        (|it| it.seen.current.leaf = None, Some(Reason::NoCertificate)),
        (|it| it.leaf().valid_from = at(11.0), Some(Reason::NotValid)),
        (|it| it.memory.force(it.seen.current.leaf.as_ref()), Some(Reason::Forced)),
        (|it| it.memory.stored.replace = Some(id(10)), Some(Reason::Forced)),
        (|it| it.poll().revoked = vec![id(10)], Some(Reason::Revoked)),
        (|it| it.leaf().has_wanted_names = false, Some(Reason::Names)),
        (|it| it.leaf().has_wanted_key = false, Some(Reason::KeyType)),
        (|it| it.poll().wrong_key = Some(id(10)), Some(Reason::KeyType)),
        (|it| it.leaf().ends = at(14.0), Some(Reason::Due)),
    ];
    for (change, wanted) in cases {
        let mut scene = Scene::at(10.0);
        change(&mut scene);
        assert_eq!(reason(&scene), wanted);
    }
}

#[test]
fn a_leaf_whose_lease_has_ended_or_that_is_revoked_is_not_usable() {
    let mut scene = Scene::at(10.0);
    assert_eq!(scene.plan().state, State::Confirmed);
    scene.poll().revoked = vec![id(10)];
    assert_eq!(scene.plan().state, State::Unusable);
    let mut scene = Scene::at(10.0);
    scene.leaf().ends = at(10.0);
    assert_eq!(scene.plan().state, State::Unusable);
}

#[test]
fn a_request_to_replace_stands_until_another_leaf_is_confirmed() {
    let mut scene = Scene::at(10.0);
    scene.memory.stored.replace = Some(id(10));
    assert!(scene.plan().memory.stored.replace.is_some());
    scene.write(|set| set.leaf.as_mut().unwrap().id = id(11));
    assert!(scene.plan().memory.stored.replace.is_some());
    scene.seen.is_confirmed = true;
    assert!(scene.plan().memory.stored.replace.is_none());
}

#[test]
fn a_guess_at_the_issuer_brings_no_needless_renewal() {
    let mut scene = Scene::at(10.0).with_new_issuer();
    assert_eq!(reason(&scene), Some(Reason::IssuerChanged));
    scene.poll().role = RoleState::NotAsked;
    assert_eq!(scene.plan().action, Action::Poll(RoleAccess::LogIn));
    scene.leaf().default_issuer = Some(id(NEW));
    assert_eq!(scene.plan().action, rest_until(70.0));
    scene.poll().role = RoleState::Read;
    assert_eq!(reason(&scene), Some(Reason::IssuerChanged));
    scene.leaf().expected_issuer = Some(id(NEW));
    assert_eq!(reason(&scene), None);
}

#[test]
fn the_first_poll_spares_the_token_when_an_issuance_is_coming() {
    for (seconds, access) in [(10.0, RoleAccess::Free), (5000.0, RoleAccess::None)] {
        let mut scene = Scene::at(seconds);
        scene.seen.poll = None;
        if access == RoleAccess::None {
            // The leaf that is due goes first.
            assert_eq!(reason(&scene), Some(Reason::Due));
            scene.offer(OLD, &[]);
        }
        assert_eq!(scene.plan().action, Action::Poll(access));
    }
}

#[test]
fn under_the_same_root_only_a_refusal_or_vaults_silence_holds_a_leaf() {
    for (seconds, verdicts, wanted) in [
        (4300.0, vec![(false, Unknown)], None),
        (4300.0, vec![(false, Accepts), (true, Unknown)], Some(Hold::NoVerdict(1))),
        (4300.0, vec![(true, Unknown), (true, Accepts)], None),
        (5000.0, vec![(true, Unknown)], None),
        (5999.0, vec![(true, Accepts), (false, Refuses)], Some(Hold::Refused(1))),
    ] {
        let mut scene = Scene::at(seconds);
        scene.offer(OLD, &verdicts);
        assert_eq!(hold(&scene), wanted, "{seconds} {verdicts:?}");
    }
    assert_eq!(
        [Unknown.after(Refuses), Unknown.after(Accepts), Accepts.after(Refuses)],
        [Refuses, Unknown, Accepts]
    );
}

#[test]
fn under_a_new_root_each_peer_must_accept_or_other_hosts_must_have_had_time() {
    let mut scene = Scene::at(200.0).with_new_issuer();
    scene.offer(NEW, &[(false, Unknown)]);
    assert_eq!(hold(&scene), Some(Hold::NoVerdict(0)));
    scene.offer(NEW, &[]);
    scene.seen.current.roots_changed_at = Some(at(100.0));
    assert_eq!(hold(&scene), Some(Hold::RootIsNew(at(220.0))));
    assert_eq!(scene.plan().action, rest_until(220.0));
    scene.spec.has_named_peers = true;
    assert_eq!(hold(&scene), None);
}

#[test]
fn a_new_root_must_first_reach_our_own_process() {
    let unconfirmed = |seconds| {
        let mut scene = Scene::at(seconds);
        scene.write(|_| {});
        let mut scene = scene.with_new_issuer();
        scene.offer(NEW, &[]);
        scene
    };
    assert_eq!(hold(&unconfirmed(5999.0)), Some(Hold::RootUnconfirmed));
    for (seconds, wanted) in [(4999.0, Some(Hold::RootUnconfirmed)), (5000.0, None)] {
        let mut scene = unconfirmed(seconds);
        scene.look(&[silent()]);
        assert_eq!(hold(&scene), wanted, "a silent process");
        scene.spec.delivers = false;
        scene.spec.signals = false;
        assert_eq!(hold(&scene), wanted, "--write-only");
        scene.spec.listeners.clear();
        assert_eq!(hold(&scene), None, "no process");
    }
    let mut scene = unconfirmed(5999.0);
    let mut listener = serving(scene.leaf(), Condition::Working);
    scene.look(&[listener.clone()]);
    assert_eq!(hold(&scene), Some(Hold::RootUnconfirmed));
    scene.seen.is_confirmed = true;
    assert_eq!(hold(&scene), None);
    listener.listed_cas = vec![id(OLD)];
    scene.look(&[listener]);
    assert_eq!(hold(&scene), Some(Hold::RootUnconfirmed));
}

#[test]
fn a_leaf_that_would_end_no_later_is_not_worth_a_reload() {
    let mut scene = Scene::at(4300.0);
    scene.offer(OLD, &[]).leaf.ends = at(6000.0);
    assert_eq!(hold(&scene), Some(Hold::EndsNoLater));
    scene.offer(OLD, &[]).leaf.ends = at(5998.0);
    assert_eq!(hold(&scene), Some(Hold::EndsNoLater));
    scene.offer(OLD, &[]).leaf.ends = at(5997.0);
    assert_eq!(hold(&scene), None, "the role's lifetime has been shortened");
    scene.offer(OLD, &[]).leaf.ends = at(6000.0);
    scene.leaf().has_wanted_names = false;
    assert_eq!(hold(&scene), None);
}

#[test]
fn an_issuer_above_a_narrow_ca_file_is_not_used() {
    let mut scene = Scene::at(10.0);
    scene.seen.current.roots = vec![intermediate(5)];
    scene.leaf().anchors = vec![intermediate(5), root(OLD)];
    scene.leaf().issuers = vec![id(5)];
    scene.poll().issuers.push(issuer(&[intermediate(5), root(OLD)], false));
    scene.offer(OLD, &[]);
    assert_eq!(hold(&scene), Some(Hold::Untrusted));
    scene.leaf().expires = at(1.0);
    assert_eq!(hold(&scene), Some(Hold::Untrusted));
}

#[test]
fn an_old_trial_is_repeated_before_the_write() {
    let mut scene = Scene::at(4300.0);
    scene.offer(OLD, &[(true, Accepts)]);
    scene.now = at(4305.0);
    assert_eq!(scene.plan().action, Action::Try(Slot::Preferred));
}

#[test]
fn a_refused_leaf_is_tried_again_and_now_and_then_issued_again() {
    let mut scene = Scene::at(4300.0);
    scene.offer(OLD, &[(true, Refuses)]);
    assert_eq!(scene.plan().action, rest_until(4310.0));
    for (seconds, wanted) in [(4899.0, None), (4900.0, Some(Reason::Due))] {
        scene.now = at(seconds);
        scene.poll().at = scene.now;
        scene.seen.candidates[0].as_mut().unwrap().trial.as_mut().unwrap().at = scene.now;
        assert_eq!(reason(&scene), wanted);
    }
    // A short leaf cannot wait for ten minutes.
    let mut scene = Scene::at(800.0);
    scene.leaf().ends = at(1000.0);
    scene.offer(OLD, &[(true, Refuses)]).at = at(700.0);
    assert_eq!(reason(&scene), Some(Reason::Due));
    // For a new issuer, it is the peer that must change.
    let mut scene = Scene::at(1000.0).with_new_issuer();
    scene.offer(NEW, &[(true, Refuses)]).at = at(0.0);
    assert_eq!(scene.plan().action, rest_until(1060.0));
}

#[test]
fn a_candidate_that_is_due_or_from_a_former_default_is_replaced() {
    let mut scene = Scene::at(4300.0);
    scene.offer(NEW, &[]);
    assert_eq!(reason(&scene), Some(Reason::Due));
    scene.offer(OLD, &[]).leaf.issued_at = at(-20_000.0);
    assert_eq!(reason(&scene), Some(Reason::Due));
}

#[test]
fn a_leaf_that_a_slow_clock_calls_early_is_awaited_and_a_single_run_waits_five_minutes_at_most() {
    let mut scene = Scene::at(4300.0);
    scene.offer(OLD, &[]).leaf.valid_from = at(4305.0);
    assert_eq!(hold(&scene), Some(Hold::NotYetValid(at(4305.0))));
    assert_eq!(scene.plan().action, rest_until(4305.0));
    scene.spec.is_once = true;
    assert_eq!(scene.plan().action, block_until(4305.0));
    scene.now = at(4305.0);
    assert_eq!(scene.plan().problems, []);
    scene.offer(OLD, &[]).leaf.valid_from = at(4606.0);
    assert_eq!(scene.plan().new_work, []);
}

#[test]
fn while_the_new_issuer_is_stuck_a_due_leaf_comes_from_the_old_one() {
    let stopgap = Action::Issue { slot: Slot::Stopgap, issuer: Some(id(OLD)), reason: Reason::Due };
    let mut scene = Scene::at(4300.0).with_new_issuer();
    scene.step(Outcome::NotDone);
    assert_eq!(scene.plan().action, stopgap);
    scene.offer(NEW, &[(true, Refuses)]);
    assert_eq!(scene.plan().action, stopgap);
    scene.poll().issuers.remove(0);
    assert!(!scene.plan().new_work.contains(&stopgap));
}

#[test]
fn after_ten_issuances_there_is_one_in_each_interval_unless_it_is_forced() {
    let mut scene = Scene::at(4300.0);
    for _ in 0..10 {
        assert!(matches!(scene.step(Outcome::Done), Action::Issue { .. }));
    }
    assert_eq!(scene.plan().problems, [Problem::TooManyIssuances]);
    scene.now = at(4360.0);
    assert!(matches!(scene.step(Outcome::Done), Action::Issue { .. }));
    assert_eq!(scene.plan().problems, [Problem::TooManyIssuances]);
    scene.memory.force(None);
    assert_eq!(reason(&scene), Some(Reason::Due));
}

#[test]
fn a_pause_holds_only_a_set_like_the_harmful_one() {
    let mut scene = Scene::at(4300.0);
    let since = at(4300.0);
    let until = at(4330.0);
    scene.memory.stored.pauses.push(Pause {
        leaf_kind: id(OLD),
        roots: vec![id(OLD)],
        since,
        until,
    });
    scene.offer(OLD, &[]);
    assert_eq!(
        (hold(&scene), scene.plan().action),
        (Some(Hold::Paused(until)), rest_until(4330.0))
    );
    scene.offer(OLD, &[]).leaf.kind = id(7);
    assert_eq!(hold(&scene), None);
    scene.offer(OLD, &[]);
    scene.seen.current.roots.push(root(7));
    assert_eq!(hold(&scene), None);
}

#[test]
fn after_a_pause_the_leaf_is_issued_again_since_the_role_may_be_mended() {
    for is_woken in [false, true] {
        let mut scene = Scene::at(4300.0);
        let since = at(4300.0);
        let until = at(4303.0);
        let pause = Pause { leaf_kind: id(OLD), roots: vec![id(OLD)], since, until };
        scene.memory.stored.pauses.push(pause);
        scene.offer(OLD, &[]);
        scene.now = at(if is_woken { 4301.0 } else { 4303.0 });
        if is_woken {
            scene.memory.wake(scene.now);
        }
        assert!(matches!(scene.step(Outcome::Done), Action::Issue { .. }));
        scene.offer(OLD, &[]);
        assert_eq!(hold(&scene), None);
    }
}

#[test]
fn a_damaged_leaf_is_restored_from_the_confirmed_set_while_vault_gives_none() {
    let mut scene = Scene::at(10.0);
    scene.write(|set| set.leaf = None);
    assert!(matches!(scene.step(Outcome::NotDone), Action::Issue { .. }));
    assert!(matches!(scene.plan().action, Action::Install { leaf: LeafSource::Confirmed, .. }));
    scene.seen.confirmed.as_mut().unwrap().leaf = None;
    assert!(scene.plan().new_work.is_empty());
}

#[test]
fn another_writers_files_are_only_reported_when_they_are_torn() {
    let mut scene = Scene::at(5000.0);
    scene.spec.writes = false;
    assert!(scene.plan().problems.is_empty() && scene.plan().new_work.is_empty());
    scene.write(|set| set.ca_file = FileState::Unusable);
    assert_eq!(
        (scene.plan().problems, scene.plan().new_work),
        (vec![Problem::UnusableFiles], vec![])
    );
}

#[test]
fn a_revoked_leaf_stays_so_while_vault_does_not_answer() {
    let mut scene = Scene::at(10.0);
    scene.poll().revoked = vec![id(10)];
    scene.memory.stored = scene.plan().memory.stored;
    scene.poll().revoked.clear();
    assert_eq!((scene.plan().state, reason(&scene)), (State::Unusable, Some(Reason::Revoked)));
}

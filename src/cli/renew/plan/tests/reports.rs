//! What counts as healthy, and what is remembered for that.

use super::scene::{NEW, OLD, Scene, at, id, leaf, root, serving, silent, timeout};
use crate::cli::renew::plan::action::Outcome::{Done, Failed, NotDone};
use crate::cli::renew::plan::action::{Action, ListenerFault, Problem};
use crate::cli::renew::plan::facts::Condition::{Refusing, Silent, Unverified, Working};
use crate::cli::renew::plan::facts::{Acceptance, Condition, Earlier, ListenerState};
use crate::cli::renew::plan::memory::RemovedRoot;
use crate::cli::renew::plan::planner::State;
use crate::cli::renew::plan::stage::{Delivery, Event, Stage};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::vault::anchors::Ca;
use crate::util::time::Timestamp;

/// A new leaf is on disk, and the process was told. Returns the listener as it was before.
fn signalled() -> (Scene, ListenerState) {
    let mut scene = Scene::at(100.0);
    let old = serving(scene.leaf(), Working);
    scene.write(|set| set.leaf = Some(leaf(11, OLD, at(100.0))));
    scene.spec.listeners = vec![id(0)];
    assert_eq!(scene.look_until_action(std::slice::from_ref(&old), Done), Action::Signal);
    scene.now = at(101.0);
    (scene, old)
}

#[test]
fn a_renewal_is_healthy_while_the_old_leaf_is_good_and_is_served_no_worse() {
    type Change = fn(&mut Scene, &mut ListenerState);
    let changes: [(Change, State); 4] = [
        (|_, _| {}, State::Renewing),
        (|_, listener| listener.condition = Refusing, State::Unconfirmed),
        (|scene, _| scene.poll().revoked.push(id(10)), State::Unconfirmed),
        (
            |scene, _| {
                scene.seen.confirmed.as_mut().unwrap().leaf.as_mut().unwrap().ends = at(101.0)
            },
            State::Unconfirmed,
        ),
    ];
    for (change, state) in changes {
        let (mut scene, mut listener) = signalled();
        change(&mut scene, &mut listener);
        scene.look(&[listener]);
        assert_eq!(scene.plan().state, state);
    }
}

#[test]
fn a_root_that_has_left_bars_a_rollback_until_it_expires() {
    for (end, is_barred) in [(1 << 40, true), (at(111.0).0 / 1000, false)] {
        let (mut scene, _) = signalled();
        let left = Ca { not_after: Timestamp::from_unix(end), ..root(NEW) };
        scene.seen.confirmed.as_mut().unwrap().roots.push(left);
        scene.look_until_action(&[silent()], Failed);
        scene.now = at(111.0);
        scene.poll().at = at(111.0);
        scene.seen.look.as_mut().unwrap().at = at(111.0);
        scene.memory.run.failures.clear();
        let plan = scene.plan();
        assert_eq!(plan.problems.contains(&Problem::NoWayBack), is_barred);
        assert_eq!(plan.action == Action::RollBack(Earlier::Confirmed), !is_barred);
    }
}

#[test]
fn an_expired_root_with_its_successors_name_shows_only_in_a_refusal() {
    for (expires, is_for_clients, condition, is_kept) in [
        (50.0, true, Refusing, true),
        (500.0, true, Refusing, false),
        (50.0, false, Refusing, false),
        (50.0, true, Working, false),
    ] {
        let mut scene = Scene::at(100.0);
        scene.leaf().is_for_clients = is_for_clients;
        scene
            .memory
            .stored
            .removed_roots
            .push(RemovedRoot { subject: id(OLD), expires: at(expires) });
        let listener =
            ListenerState { listed_cas: vec![id(OLD)], ..serving(scene.leaf(), condition) };
        scene.look(std::slice::from_ref(&listener));
        assert_eq!(
            scene.count_signals(std::slice::from_ref(&listener)),
            if is_kept { 3 } else { 0 }
        );
        let fault = Problem::Listener(0, ListenerFault::KeepsCa(id(OLD)));
        assert_eq!(scene.plan().problems.contains(&fault), is_kept);
    }
}

#[test]
fn a_listeners_condition_is_how_far_a_client_gets() {
    let conditions = [(false, false), (false, true), (true, true)]
        .map(|(is_verified, has_chain)| Condition::of(Acceptance::Unknown, is_verified, has_chain));
    assert_eq!(conditions, [Silent, Unverified, Refusing]);
}

#[test]
fn a_poll_is_repeated_soon_unless_vault_has_given_a_definite_answer() {
    let answered = |kind, status| Error::new(kind, "").with_status(Some(status));
    for (error, is_repeated) in [
        (timeout(), true),
        (answered(ErrorKind::Sealed, 503), true),
        (Error::new(ErrorKind::Load, ""), true),
        (answered(ErrorKind::Rejected, 400), false),
    ] {
        let mut scene = Scene::at(100.0);
        scene.poll().errors.push(error);
        assert_eq!(scene.poll().is_worth_repeating(), is_repeated);
    }
}

#[test]
fn of_many_revoked_leaves_those_on_disk_are_remembered() {
    let mut scene = Scene::at(100.0);
    scene.memory.stored.revoked = (3..=10).map(id).collect();
    assert_eq!(scene.plan().memory.stored.revoked.len(), 8);
    scene.poll().revoked.push(id(2));
    assert_eq!(scene.plan().memory.stored.revoked, [id(10)]);
}

#[test]
fn a_signal_that_disturbs_nobody_ends_the_watch_unless_an_earlier_one_has_worked() {
    for is_told in [false, true] {
        let stage = Stage::Awaited { since: at(0.0), is_told };
        let mut delivery = Delivery { set: Some(id(1)), stage, baseline: vec![(id(0), Working)] };
        delivery.note(Event::Signalled { outcome: NotDone, since: at(1.0) });
        assert_eq!(delivery.baseline.len(), usize::from(is_told));
    }
}

#[test]
fn files_count_as_untold_only_if_there_was_no_signal_and_no_listener() {
    let mut scene = Scene::at(100.0);
    scene.write(|set| set.leaf = Some(leaf(11, OLD, at(100.0))));
    assert_eq!([scene.step(Done), scene.step(Done)], [Action::Signal, Action::Confirm]);
    scene.seen.is_confirmed = true;
    assert_eq!(scene.plan().memory.stored.delivery.stage, Stage::Confirmed);
}

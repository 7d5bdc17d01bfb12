//! Signals, their verdicts, and rollbacks.

use std::time::Duration;

use crate::cli::renew::plan::action::Outcome::{Done, Failed, NotDone};
use crate::cli::renew::plan::action::{Action, ListenerFault, Problem, Task};
use crate::cli::renew::plan::facts::Condition::{Refusing, Unverified, Working};
use crate::cli::renew::plan::facts::{Earlier, ListenerSnapshot, ListenerState};
use crate::cli::renew::plan::memory::ThisRun;
use crate::cli::renew::plan::planner::State;
use crate::cli::renew::plan::stage::{Event, Stage};
use crate::cli::renew::plan::tests::scene::{
    NEW, OLD, Scene, at, block_until, id, leaf, rest_until, root, serving, silent,
};
use crate::cli::renew::plan::time::Turn;

/// A new leaf is on disk, and one listener serves the old one, which is returned second.
fn renewed() -> (Scene, ListenerState, ListenerState) {
    let mut scene = Scene::at(100.0);
    let old = serving(scene.leaf(), Working);
    scene.write(|set| set.leaf = Some(leaf(11, OLD, at(100.0))));
    scene.spec.listeners = vec![id(0)];
    let new = serving(scene.leaf(), Working);
    (scene, old, new)
}

fn signalled() -> (Scene, ListenerState, ListenerState) {
    let (mut scene, old, new) = renewed();
    assert_eq!(scene.look_until_action(std::slice::from_ref(&old), Done), Action::Signal);
    (scene, old, new)
}

fn listing(mut listener: ListenerState, cas: &[u64]) -> ListenerState {
    listener.listed_cas = cas.iter().copied().map(id).collect();
    listener
}

#[test]
fn three_good_looks_confirm_and_end_the_watch() {
    let (mut scene, _, new) = signalled();
    assert_eq!(scene.plan().action, block_until(100.2));
    assert_eq!(scene.look_until_action(&[new], Done), Action::Confirm);
    assert_eq!((scene.now, scene.stage()), (at(100.6), Stage::Judged));
    scene.seen.is_confirmed = true;
    scene.memory.run = ThisRun::default();
    assert_eq!((scene.plan().action, scene.plan().state), (rest_until(160.0), State::Confirmed));
}

#[test]
fn a_served_leaf_needs_no_signal_but_a_new_ca_file_does() {
    let (mut scene, _, new) = renewed();
    assert_eq!(scene.look_until_action(std::slice::from_ref(&new), Done), Action::Confirm);
    scene.seen.previous = Some(scene.seen.current.clone());
    assert_eq!(scene.look_until_action(std::slice::from_ref(&new), Done), Action::Signal);
    assert_eq!(scene.look_until_action(&[new], Done), Action::Confirm);
}

#[test]
fn a_deaf_process_gets_three_signals_and_then_one_at_half_of_what_it_has_left() {
    let (mut scene, old, _) = signalled();
    let old = [old];
    for seconds in [110.0, 120.0] {
        assert_eq!((scene.look_until_action(&old, Done), scene.now), (Action::Signal, at(seconds)));
    }
    assert!(matches!(scene.look_until_action(&old, Done), Action::Wait { .. }));
    assert_eq!(scene.plan().problems, [Problem::Listener(0, ListenerFault::OldLeaf)]);
    while scene.look_until_action(&old, Done) != Action::Signal {}
    assert_eq!(scene.now, at(120.0 + 2940.0));
    assert!(matches!(scene.look_until_action(&old, Done), Action::Wait { .. }));
    scene.memory.wake(scene.now);
    assert_eq!(scene.look_until_action(&old, Done), Action::Signal);
}

#[test]
fn a_further_signal_waits_for_a_renewal_but_the_first_does_not() {
    let (mut scene, old, _) = renewed();
    scene.leaf().has_wanted_names = false;
    let old = [old];
    assert_eq!(scene.look_until_action(&old, Done), Action::Signal);
    assert!(matches!(scene.look_until_action(&old, Done), Action::Issue { .. }));
    let (mut scene, ..) = renewed();
    scene.leaf().has_wanted_names = false;
    scene.seen.is_confirmed = true;
    assert!(matches!(scene.look_until_action(&old, Done), Action::Issue { .. }));
}

#[test]
fn a_process_that_watches_its_files_is_given_its_time_once() {
    let (mut scene, old, _) = signalled();
    scene.spec.signals = false;
    assert!(matches!(scene.look_until_action(&[old], Done), Action::Wait { .. }));
    assert_eq!(scene.plan().problems, [Problem::Listener(0, ListenerFault::OldLeaf)]);
}

#[test]
fn a_single_run_retries_a_failed_command_only_for_the_time_of_a_verification() {
    for (outcome, wanted) in [(Failed, vec![0, 500, 1500, 3500, 7500]), (NotDone, vec![0])] {
        let (mut scene, old, _) = renewed();
        scene.spec.is_once = true;
        let mut tries = Vec::new();
        while scene.look_until_action(std::slice::from_ref(&old), outcome) == Action::Signal {
            tries.push((scene.now - at(100.0)).as_millis());
            assert_eq!(scene.plan().problems, [Problem::Failed(Task::Signal)]);
        }
        assert_eq!((tries, scene.stage() != Stage::Owed), (wanted, outcome == Failed));
    }
}

#[test]
fn new_files_get_a_signal_at_once_though_the_last_has_failed() {
    let (mut scene, ..) = renewed();
    scene.spec.listeners.clear();
    assert_eq!(scene.step(Failed), Action::Signal);
    assert_eq!(scene.plan().action, rest_until(100.5));
    scene.memory.record(&Action::Adopt, Done, scene.now);
    assert_eq!(scene.plan().action, Action::Signal);
}

#[test]
fn a_turn_is_awaited_unless_the_old_leaf_would_run_out() {
    let (mut scene, mut old, _) = renewed();
    scene.spec.turn = Some(Turn { index: 2, count: 3 });
    scene.step(Done);
    scene.look(std::slice::from_ref(&old));
    assert_eq!(scene.plan().action, block_until(110.0));
    scene.seen.look.as_mut().unwrap().took = Duration::from_millis(6500);
    assert_eq!(scene.plan().action, block_until(106.0));
    old.served.as_mut().unwrap().expires = at(120.0);
    scene.look(&[old]);
    assert_eq!(scene.plan().action, Action::Signal);
}

#[test]
fn harm_is_taken_back_when_its_time_is_up_even_by_a_later_run() {
    for restarts in [false, true] {
        let (mut scene, old, new) = signalled();
        if restarts {
            scene.memory.run = ThisRun::default();
            scene.seen.look = None;
        }
        let harmed = [ListenerState { condition: Refusing, ..new }];
        assert_eq!(scene.look_until_action(&harmed, Done), Action::RollBack(Earlier::Confirmed));
        assert_eq!(scene.now, at(110.4));
        let pause = &scene.memory.stored.pauses[0];
        assert_eq!((pause.leaf_kind, pause.until), (id(OLD), at(110.4 + 2944.8)));

        scene.seen.current = scene.seen.confirmed.take().unwrap();
        scene.seen.is_confirmed = true;
        scene.look(&[silent()]);
        assert_eq!(scene.step(NotDone), Action::Signal, "the first try needs no look");
        assert!(matches!(scene.look_until_action(&[silent()], Done), Action::Wait { .. }));
        while scene.look_until_action(std::slice::from_ref(&old), Done) != Action::Signal {}
        assert_eq!(scene.stage(), Stage::Restored { since: scene.now });
        scene.look_until_action(&[old], Done);
        assert_eq!(
            (scene.plan().state, scene.plan().memory.stored.delivery.baseline),
            (State::Confirmed, vec![])
        );
    }
}

#[test]
fn a_second_rollback_replaces_only_the_pause_of_its_own_kind() {
    let (mut scene, ..) = signalled();
    for (kind, roots, pauses) in [(7, 1, 1), (7, 1, 1), (8, 1, 2), (8, 2, 3)] {
        scene.leaf().kind = id(kind);
        scene.seen.current.roots = (1..=roots).map(root).collect();
        assert_eq!(
            scene.look_until_action(&[silent()], Failed),
            Action::RollBack(Earlier::Confirmed)
        );
        assert_eq!(scene.memory.stored.pauses.len(), pauses);
        scene.memory.run.failures.clear();
    }
}

#[test]
fn with_no_confirmed_set_the_previous_one_is_the_way_back_and_else_there_is_none() {
    let (mut scene, ..) = signalled();
    scene.seen.previous = scene.seen.confirmed.take();
    assert_eq!(scene.look_until_action(&[silent()], Failed), Action::RollBack(Earlier::Previous));
    type Change = fn(&mut Scene);
    let changes: [Change; 3] = [
        |it| it.spec.writes = false,
        |it| it.seen.is_confirmed = true,
        |it| it.seen.confirmed.as_mut().unwrap().leaf.as_mut().unwrap().expires = at(101.0),
    ];
    for change in changes {
        let (mut scene, ..) = signalled();
        change(&mut scene);
        scene.look_until_action(&[silent()], Done);
        let harmed = Problem::Listener(0, ListenerFault::Harmed);
        assert_eq!(scene.plan().problems, [harmed, Problem::NoWayBack]);
    }
}

#[test]
fn what_fails_after_the_verdict_or_by_the_old_leafs_expiry_is_not_rolled_back() {
    let (mut scene, mut old, _) = signalled();
    assert_eq!(scene.count_signals(std::slice::from_ref(&old)), 2);
    assert!(matches!(scene.look_until_action(&[silent()], Done), Action::Wait { .. }));
    assert_eq!(scene.plan().problems, [Problem::Listener(0, ListenerFault::Silent)]);

    let (mut scene, ..) = signalled();
    old.condition = Unverified;
    old.served.as_mut().unwrap().expires = at(100.0);
    assert_eq!(scene.look_until_action(&[old], Done), Action::Signal);
}

#[test]
fn the_worst_listener_is_named_and_one_that_is_silent_confirms_nothing() {
    let (mut scene, old, mut new) = renewed();
    assert!(matches!(
        scene.look_until_action(&[new.clone(), silent(), silent()], Done),
        Action::Wait { .. }
    ));
    scene.look(&[new.clone(), silent(), silent()]);
    assert_eq!(scene.plan().problems, [Problem::Listener(1, ListenerFault::Silent)]);
    new.served.as_mut().unwrap().has_intermediates = false;
    let listeners = [silent(), new, old];
    scene.look(&listeners);
    assert_eq!(scene.count_signals(&listeners), 3);
    assert_eq!(scene.plan().problems, [Problem::Listener(1, ListenerFault::NoIntermediates)]);
}

#[test]
fn a_root_that_leaves_while_there_is_no_leaf_to_deliver_is_remembered() {
    let (mut scene, _, _) = signalled();
    scene.seen.current.roots = vec![root(NEW)];
    scene.seen.current.leaf = None;
    let removed = scene.plan().memory.stored.removed_roots;
    assert_eq!(Vec::from_iter(removed.iter().map(|root| root.subject)), [id(OLD)]);
}

#[test]
fn a_listener_with_old_client_cas_is_the_way_back_and_is_reported_until_it_has_the_new() {
    let (mut scene, _, new) = signalled();
    scene.seen.current.roots = vec![root(NEW)];
    scene.spec.writes = false;
    let lacking = [listing(new.clone(), &[OLD])];
    assert_eq!((scene.look_until_action(&lacking, Done), scene.now), (Action::Confirm, at(110.0)));
    scene.seen.is_confirmed = true;
    scene.seen.confirmed = None;
    assert_eq!(scene.count_signals(&lacking), 2);
    let keeps = vec![Problem::Listener(0, ListenerFault::KeepsCa(id(OLD)))];
    assert_eq!((scene.plan().problems, scene.plan().state), (keeps.clone(), State::Unconfirmed));

    for (listener, is_remembered) in [
        (silent(), true),
        (ListenerState { condition: Unverified, ..new.clone() }, true),
        (ListenerState { condition: Refusing, ..new.clone() }, false),
        (listing(new.clone(), &[NEW]), false),
    ] {
        scene.look(&[listener]);
        assert_eq!(scene.plan().memory.stored.removed_roots.len(), usize::from(is_remembered));
    }
    scene.look(&lacking);
    scene.seen.current.roots.push(root(OLD));
    assert_eq!(scene.plan().problems, [Problem::Listener(0, ListenerFault::LacksCa(id(NEW)))]);
    assert!(scene.plan().memory.stored.removed_roots.is_empty());
    scene.seen.current.roots.pop();
    scene.memory.stored.removed_roots[0].expires = scene.now;
    assert_eq!(scene.plan().problems, keeps, "with only an expired root, it refuses everybody");
    scene.look(&[listing(new, &[OLD, NEW])]);
    assert_eq!(scene.plan().state, State::Confirmed);
}

#[test]
fn write_only_neither_signals_nor_looks() {
    let (mut scene, ..) = renewed();
    scene.spec.delivers = false;
    assert_eq!((scene.plan().new_work, scene.plan().state), (vec![], State::Confirmed));
    scene.seen.needs_adoption = true;
    assert_eq!((scene.plan().action, scene.plan().state), (Action::Adopt, State::Unconfirmed));
}

#[test]
fn a_look_counts_only_if_it_saw_these_files_after_the_signal_and_not_in_the_future() {
    type Change = fn(&mut ListenerSnapshot);
    let changes: [(Change, bool); 4] = [
        (|_| {}, true),
        (|look| look.set = id(100), false),
        (|look| look.at = at(100.0), false),
        (|look| look.at = at(102.0), false),
    ];
    for (change, counts) in changes {
        let (mut scene, _, new) = signalled();
        scene.now = at(101.0);
        scene.look(&[new]);
        change(scene.seen.look.as_mut().unwrap());
        assert_eq!(scene.plan().memory.run.tally.good_in_a_row, u32::from(counts));
    }
}

#[test]
fn a_later_run_gives_a_signal_its_time_and_then_takes_it_as_sent() {
    let (mut scene, _, new) = signalled();
    scene.memory.run = ThisRun::default();
    scene.seen.look = None;
    scene.seen.current.roots.push(root(NEW));
    let action = scene.look_until_action(&[listing(new, &[OLD])], Done);
    assert_eq!((action, scene.now), (Action::Confirm, at(110.0)));
}

#[test]
fn a_second_signal_yields_to_a_renewal_even_when_the_watch_is_over() {
    let (mut scene, old, _) = signalled();
    scene.memory.stored.delivery.note(Event::Verdict);
    scene.leaf().has_wanted_names = false;
    assert!(matches!(scene.look_until_action(&[old], Done), Action::Issue { .. }));
}

#[test]
fn a_confirmed_listener_that_lacks_a_ca_gets_a_signal() {
    let mut scene = Scene::at(100.0).with_new_issuer();
    scene.poll().issuers[1].is_in_use = false;
    let lacking = [listing(serving(scene.leaf(), Working), &[OLD])];
    scene.look(&lacking);
    assert_eq!(scene.look_until_action(&lacking, Done), Action::Signal);
}

#[test]
fn a_leaf_that_is_not_for_servers_is_not_confirmed_even_if_it_is_the_first() {
    let (mut scene, _, mut new) = renewed();
    new.condition = Unverified;
    assert_eq!(scene.look_until_action(std::slice::from_ref(&new), Done), Action::Confirm);
    new.served.as_mut().unwrap().is_unfit = true;
    scene.look(&[new]);
    let plan = scene.plan();
    assert_eq!(
        (plan.problems, plan.new_work),
        (vec![Problem::Listener(0, ListenerFault::UnfitLeaf)], vec![])
    );
}

#[test]
fn a_command_that_keeps_failing_does_not_make_a_later_stop_count_as_harm() {
    let (mut scene, old, _) = renewed();
    while scene.now < at(130.0) {
        scene.look_until_action(std::slice::from_ref(&old), Failed);
    }
    while scene.look_until_action(std::slice::from_ref(&old), Failed) != Action::Signal {}
    while scene.now < at(200.0) {
        assert!(matches!(scene.look_until_action(&[silent()], Failed), Action::Wait { .. }));
    }
}

#[test]
fn files_that_no_process_was_told_of_are_signalled_once_there_is_a_way() {
    let (mut scene, ..) = renewed();
    scene.spec.listeners.clear();
    scene.spec.signals = false;
    assert_eq!(scene.step(Done), Action::Confirm);
    scene.seen.is_confirmed = true;
    assert_eq!(scene.plan().state, State::Confirmed);
    scene.spec.signals = true;
    assert_eq!(scene.step(Done), Action::Signal);
    assert_eq!(scene.plan().state, State::Confirmed);
}

//! When things are due, repeated and forgotten.

use std::time::{Duration, SystemTime};

use crate::cli::renew::plan::action::{Action, Outcome, Problem, Task};
use crate::cli::renew::plan::facts::{RoleAccess, Slot};
use crate::cli::renew::plan::memory::Pause;
use crate::cli::renew::plan::tests::scene::{OLD, Scene, at, id, rest_until, timeout};
use crate::cli::renew::plan::time::{Time, Turn};
use crate::util::time::Timestamp;

#[test]
fn times_convert_without_loss_and_a_span_excludes_its_end() {
    let time = Time::from(SystemTime::UNIX_EPOCH + Duration::from_millis(7_250));
    assert_eq!((time, Timestamp::from(time).unix()), (Time(7_250), 7));
    assert_eq!(Time::from(Timestamp::from_unix(7)), Time(7_000));
    let is_within = |now| time.is_within(Duration::from_secs(1), Time(now));
    assert_eq!([7_249, 7_250, 8_249, 8_250].map(is_within), [false, true, true, false]);
}

#[test]
fn each_server_has_the_first_half_of_its_own_slot() {
    let wait = |index, seconds| {
        Turn { index, count: 3 }.wait(Duration::from_secs(10), at(seconds)).as_millis()
    };
    assert_eq!([0.0, 4.999, 5.0, 29.0].map(|seconds| wait(0, seconds)), [0, 0, 25_000, 1_000]);
    assert_eq!([0, 1, 2].map(|index| wait(index, 21.0)), [9_000, 19_000, 0]);
}

#[test]
fn a_leaf_is_due_at_the_chosen_share_less_up_to_a_seventh() {
    let mut scene = Scene::at(0.0);
    let mut due = |renew_at, spread| {
        scene.spec.renew_at = renew_at;
        scene.leaf().spread = spread;
        let due = scene.seen.current.leaf.as_ref().unwrap().due(&scene.spec);
        (due.0 - at(0.0).0 + 500) / 1000
    };
    assert_eq!([due(None, 0.0), due(None, 1.0)], [3600, 4200]);
    assert_eq!([due(Some(0.35), 0.0), due(Some(0.5), 1.0)], [1800, 3000]);
    assert_eq!(scene.leaf().last_stretch(), at(5000.0));
    assert_eq!(
        [0.0, 5999.999, 6000.0].map(|now| scene.leaf().is_valid(at(now))),
        [true, true, false]
    );
}

#[test]
fn polls_come_ten_times_in_a_lifetime_and_sooner_after_a_failure() {
    let mut scene = Scene::at(0.0);
    assert_eq!(scene.plan().action, rest_until(60.0));
    scene.spec.spread = 0.5;
    assert_eq!(scene.plan().action, rest_until(45.0));
    scene.poll().errors.push(timeout());
    assert_eq!(scene.plan().action, rest_until(7.5));
    scene.leaf().ends = at(40.0);
    assert_eq!(scene.step(Outcome::Done), rest_until(3.0));
    let max_age = Duration::from_millis(2850);
    assert_eq!(scene.plan().action, Action::Glance { access: RoleAccess::Free, max_age });
    scene.spec.is_once = true;
    assert!(matches!(scene.plan().action, Action::Wait { is_busy: false, .. }));
}

#[test]
fn sighup_or_a_clock_that_is_set_back_brings_a_poll() {
    let mut scene = Scene::at(100.0);
    scene.memory.wake(at(100.0));
    assert_eq!(scene.plan().action, rest_until(160.0));
    scene.now = at(99.0);
    assert_eq!(scene.plan().action, Action::Poll(RoleAccess::Free));
    scene.now = at(101.0);
    scene.memory.wake(scene.now);
    assert_eq!(scene.plan().action, Action::Poll(RoleAccess::Free));
}

#[test]
fn a_failure_is_retried_after_pauses_that_double_and_near_the_end_stop_at_ten_seconds() {
    let mut scene = Scene::at(5800.0);
    let mut pauses = Vec::new();
    for _ in 0..6 {
        assert!(matches!(scene.step(Outcome::NotDone), Action::Issue { .. }));
        assert_eq!(scene.plan().problems, [Problem::Failed(Task::Issue(Slot::Preferred))]);
        let before = scene.now;
        scene.step(Outcome::Done);
        pauses.push((scene.now - before).as_millis());
    }
    assert_eq!(pauses, [500, 1000, 2000, 4000, 8000, 10_000]);
}

#[test]
fn a_failure_that_no_longer_matters_is_not_reported_and_is_forgotten_after_a_minute() {
    let mut scene = Scene::at(10.0);
    scene.memory.record(&Action::Confirm, Outcome::Failed, at(10.0));
    let plan = scene.plan();
    assert_eq!((plan.problems.len(), plan.memory.run.failures.len()), (0, 1));
    scene.now = at(70.0);
    assert!(scene.plan().memory.run.failures.is_empty());
    scene.spec.signals = false;
    scene.seen.is_confirmed = false;
    assert_eq!(scene.plan().memory.run.failures.len(), 1);
}

#[test]
fn a_pause_ends_on_time_and_keeps_its_length_when_the_clock_is_set_back() {
    let mut scene = Scene::at(0.0);
    let pause = Pause { leaf_kind: id(OLD), roots: Vec::new(), since: at(500.0), until: at(600.0) };
    scene.memory.stored.pauses.push(pause);
    let mut end_at = |now| {
        scene.now = at(now);
        scene.plan().memory.stored.pauses.first().map(|pause| pause.until)
    };
    assert_eq!([20.0, 599.0, 600.0].map(&mut end_at), [Some(at(120.0)), Some(at(600.0)), None]);
}

#[test]
fn a_leaf_of_72_hours_has_vault_polled_each_18_minutes_and_an_outage_each_5_at_least() {
    let mut scene = Scene::at(0.0);
    (scene.leaf().ends, scene.leaf().expires) = (at(72.0 * 3600.0), at(72.0 * 3600.0));
    assert_eq!(scene.plan().action, rest_until(1080.0));
    scene.poll().errors.push(timeout());
    let mut gaps = Vec::new();
    for _ in 0..12 {
        let before = scene.now;
        scene.step(Outcome::Done);
        gaps.push((scene.now - before).as_secs());
        scene.poll().at = scene.now;
    }
    assert_eq!(gaps, [10, 10, 10, 15, 22, 33, 50, 75, 113, 170, 256, 300]);
}

#[test]
fn a_leaf_that_is_due_is_issued_before_the_first_poll() {
    let mut scene = Scene::at(4300.0);
    scene.seen.poll = None;
    assert!(matches!(scene.step(Outcome::NotDone), Action::Issue { .. }));
    assert_eq!(scene.plan().action, Action::Poll(RoleAccess::None));
}

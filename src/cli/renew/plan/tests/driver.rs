//! What the loop makes of an outcome, and what it discards.

use std::time::Duration;

use futures_util::FutureExt;

use super::scene::{OLD, Scene, at, leaf, timeout};
use crate::cli::renew::plan::action::{Action, Outcome};
use crate::cli::renew::plan::driver::{Change, Driver, Host, Next, Outdated, Reading};
use crate::cli::renew::plan::facts::Slot;
use crate::cli::renew::plan::memory::Stored;
use crate::cli::renew::plan::planner::Plan;
use crate::cli::renew::plan::time::{Time, Turn};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;

/// Each action works, and changes nothing.
struct Theatre {
    scene: Scene,
    discarded: Vec<Outdated>,
}

impl Host for Theatre {
    async fn read(&mut self) -> Result<Reading<'_>, Error> {
        let Scene { spec, seen, now, .. } = &self.scene;
        Ok(Reading { spec, seen, stored: None, is_guest: false, now: *now })
    }

    async fn store(&mut self, _: &Stored) {}

    fn show(&mut self, _: &Plan) {}

    async fn act(&mut self, _: &Action, _: bool) -> Result<(), Error> {
        Ok(())
    }

    fn discard(&mut self, outdated: Outdated) {
        self.discarded.push(outdated);
    }

    fn now(&self) -> Time {
        self.scene.now
    }
}

fn step(scene: Scene) -> (Next, Vec<Outdated>) {
    let mut host = Theatre { scene, discarded: Vec::new() };
    let next = Driver::new(false).step(&mut host).now_or_never().unwrap().unwrap();
    (next, host.discarded)
}

#[test]
fn only_a_refusal_or_a_request_that_never_left_has_had_no_effect() {
    let answered = |status| Error::new(ErrorKind::Rejected, "").with_status(Some(status));
    for (error, outcome) in [
        (answered(400), Outcome::NotDone),
        (timeout().unprocessed(), Outcome::NotDone),
        (answered(500), Outcome::Failed),
        (timeout(), Outcome::Failed),
    ] {
        assert_eq!(Outcome::of(&Err(error)), outcome);
    }
}

#[test]
fn new_settings_may_come_after_a_routine_poll_or_in_a_long_wait_but_not_within_a_renewal() {
    let mut routine = Scene::at(100.0);
    routine.now = at(200.0);
    assert_eq!(step(routine).0, Next::Rest(Duration::ZERO));
    assert_eq!(step(Scene::at(4300.0)).0, Next::Step);
    for (now, is_once, next) in [
        (100.0, false, Next::Rest(Duration::from_secs(10))),
        (100.0, true, Next::Sleep(Duration::from_secs(10))),
        (109.0, false, Next::Sleep(Duration::from_secs(1))),
    ] {
        let mut scene = Scene::at(now);
        scene.write(|set| set.leaf = Some(leaf(11, OLD, at(100.0))));
        scene.spec.turn = Some(Turn { index: 2, count: 3 });
        scene.spec.is_once = is_once;
        assert_eq!(step(scene).0, next);
    }
}

#[test]
fn new_files_bring_another_poll_only_if_the_old_ones_have_failed_it() {
    for (kind, is_discarded) in [(ErrorKind::ServerUntrusted, true), (ErrorKind::Sealed, false)] {
        let mut scene = Scene::at(4300.0);
        scene.offer(OLD, &[]);
        scene.poll().errors.push(Error::new(kind, ""));
        assert_eq!(step(scene).1.contains(&Outdated::Poll), is_discarded);
    }
}

#[test]
fn sighup_discards_what_was_learnt_under_other_settings() {
    let of_vault = [Slot::Preferred, Slot::Stopgap].map(Outdated::Candidate);
    let of_vault = [&of_vault[..], &[Outdated::Poll, Outdated::Survey]].concat();
    for (of_request, of_listeners, discarded) in
        [(false, false, vec![]), (true, false, of_vault), (false, true, vec![Outdated::Look])]
    {
        let mut host = Theatre { scene: Scene::at(100.0), discarded: Vec::new() };
        let mut driver = Driver::new(false);
        driver.hang_up(&mut host, Change { of_request, of_listeners });
        assert_eq!((host.discarded, driver.memory.run.woken_at), (discarded, at(100.0)));
    }
}

//! The machine and the kept keys, against a server that changes its mind, resets and goes away.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::machine::{Change, Choice, Machine};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::identity::fall_back_keys::{FallBackKeys, ReplacedKey};
use crate::tls::verdict::Verdict;

struct World {
    now: Instant,
    machine: Machine,
    keys: FallBackKeys<()>,
    current: u64,
    /// What the server accepts.
    trusted: BTreeSet<u64>,
    /// The rest is the oracle's own record.
    replaced_at: BTreeMap<u64, Instant>,
    refused_at: BTreeMap<u64, Instant>,
    proven: Option<u64>,
    unclear_in_a_row: usize,
}

impl World {
    fn new() -> Self {
        let mut keys = FallBackKeys::default();
        keys.keep_for(LIMIT);
        let mut machine = Machine::new(true, None, 0);
        machine.new_generation(1, &[]);
        Self {
            now: Instant::now(),
            machine,
            keys,
            current: 1,
            trusted: BTreeSet::from([1]),
            replaced_at: BTreeMap::new(),
            refused_at: BTreeMap::new(),
            proven: None,
            unclear_in_a_row: 0,
        }
    }

    /// It has accepted chain 1, refuses chain 2, and is being called with chain 1.
    fn falling_back() -> Self {
        let mut world = Self::new();
        assert_eq!(world.dial(&mut || true), 1);
        world.renew(false);
        assert_eq!(world.dial(&mut || true), 1);
        world
    }

    fn renew(&mut self, is_trusted: bool) {
        let old = ReplacedKey { key: (), chain: self.current, at: self.now, time_left: LIMIT * 2 };
        self.keys.add(old, self.machine.proven().as_slice());
        self.replaced_at.insert(self.current, self.now);
        self.current += 1;
        self.unclear_in_a_row = 0;
        self.trusted.extend(is_trusted.then_some(self.current));
        self.reload();
    }

    fn reload(&mut self) {
        self.machine.new_generation(self.current, &self.keys.ends(self.current, LIMIT));
    }

    fn ask(&mut self, chain: u64, is_clear: bool) -> Verdict {
        if chain == self.current {
            self.unclear_in_a_row = if is_clear { 0 } else { self.unclear_in_a_row + 1 };
        }
        if !is_clear {
            Verdict::Inconclusive
        } else if self.trusted.contains(&chain) {
            self.proven = Some(chain);
            self.refused_at.remove(&chain);
            Verdict::Accepted
        } else {
            self.refused_at.insert(chain, self.now);
            Verdict::Refused(Error::new(ErrorKind::CertificateRefused, "no"))
        }
    }

    fn test(&mut self, chain: u64, is_clear: bool) -> Option<Change> {
        let before = (self.machine.fall_back(), self.machine.is_refused());
        let verdict = self.ask(chain, is_clear);
        let change = self.machine.tested(chain, &verdict, self.now);
        if !is_clear && chain == self.current && self.unclear_in_a_row < 3 {
            assert_eq!((self.machine.fall_back(), self.machine.is_refused()), before);
        }
        assert!(is_clear || change != Some(Change::Accepts));
        change
    }

    /// Returns the chain that the call has used.
    fn dial(&mut self, is_clear: &mut impl FnMut() -> bool) -> u64 {
        self.machine.advance(self.now);
        for _ in 0..10 {
            let chain = match self.machine.choice(self.now) {
                Choice::Current => self.current,
                Choice::Earlier(chain) => chain,
                Choice::AfterTest(chain) => {
                    self.test(chain, is_clear());
                    continue;
                }
            };
            self.assert_proven_key_was_offered(chain);
            let verdict = self.ask(chain, true);
            self.machine.verdict(chain, &verdict, self.now);
            return chain;
        }
        panic!("the tests go round and round: {:?}", self.machine);
    }

    /// As the task does.
    fn wait(&mut self, span: Duration, is_clear: &mut impl FnMut() -> Option<bool>) {
        let end = self.now + span;
        while let Some(wake_at) = self.machine.wake_at().filter(|at| *at <= end) {
            self.now = self.now.max(wake_at);
            self.machine.advance(self.now);
            if self.machine.take_due_test(self.now)
                && let Some(is_clear) = is_clear()
            {
                self.test(self.current, is_clear);
            }
            assert!(self.machine.wake_at().is_none_or(|next| next > self.now), "it spins");
        }
        self.now = end;
    }

    fn is_within_its_duration(&self, chain: u64) -> bool {
        self.replaced_at.get(&chain).is_some_and(|at| self.now < *at + LIMIT)
    }

    fn assert_proven_key_was_offered(&self, chosen: u64) {
        let Some(proven) = self.proven.filter(|it| self.is_within_its_duration(*it)) else {
            return;
        };
        if self.machine.is_refused() && !self.refused_at.contains_key(&proven) {
            assert_ne!(chosen, self.current, "chain {proven} was passed over: {:?}", self.machine);
        }
    }

    fn assert_invariants(&self) {
        assert_eq!(self.machine.proven(), self.proven);
        if let Some(proven) = self.proven.filter(|chain| self.is_within_its_duration(*chain)) {
            assert!(self.keys.key(proven).is_some(), "the key of chain {proven} is lost");
        }
        let offered = match self.machine.choice(self.now) {
            Choice::Earlier(chain) | Choice::AfterTest(chain) => Some(chain),
            Choice::Current => None,
        };
        for chain in offered.into_iter().chain(self.machine.fall_back()) {
            assert!(chain == self.current || self.is_within_its_duration(chain), "{chain} is used");
        }
    }
}

#[test]
fn the_proven_key_is_kept_for_its_duration_and_no_key_is_used_after_it() {
    let mut fall_backs = 0;
    for seed in 0..2000 {
        let _seed = NamesSeed(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new();
        for _ in 0..200 {
            let unclear = random.u8(..3) * 40;
            match random.u8(..10) {
                0..=2 => world.renew(random.u8(..4) == 0),
                3 => world.reload(),
                4 => drop(world.trusted.insert(random.u64(1..=world.current))),
                5 => world.trusted.retain(|_| random.u8(..4) > 0),
                6 => {
                    let span = Duration::from_millis(random.u64(..LIMIT.as_millis() as u64 / 2));
                    let is_up = random.u8(..5) > 0;
                    world.wait(span, &mut || is_up.then(|| random.u8(..100) >= unclear));
                }
                _ => {
                    let used = world.dial(&mut || random.u8(..100) >= unclear);
                    fall_backs += usize::from(used != world.current);
                }
            }
            world.assert_invariants();
        }
        // Once the server accepts the current certificate, the machine finds out and then rests.
        world.trusted.insert(world.current);
        world.wait(Duration::from_secs(5), &mut || Some(true));
        assert_eq!(world.machine.wake_at(), None);
        assert_eq!(world.dial(&mut || true), world.current);
    }
    assert!(fall_backs > 10_000, "only {fall_backs} calls fell back");
}

#[test]
fn a_refusal_ends_after_three_unclear_tests_in_a_row_and_the_proven_key_stays() {
    let mut world = World::falling_back();
    for is_clear in [false, false, true, false, false] {
        assert_eq!(world.test(2, is_clear), None);
        assert_eq!(world.machine.choice(world.now), Choice::Earlier(1));
    }
    assert_eq!(world.test(2, false), Some(Change::StopsObjecting));
    assert_eq!(
        (world.machine.choice(world.now), world.machine.proven()),
        (Choice::Current, Some(1))
    );
}

#[test]
fn one_unclear_test_is_enough_for_a_renewal_unless_the_one_before_was_refused() {
    let mut world = World::new();
    world.renew(true);
    world.test(2, false);
    assert_eq!(world.machine.choice(world.now), Choice::Current);

    let mut world = World::falling_back();
    world.renew(false);
    world.test(3, false);
    assert_eq!(world.dial(&mut || true), 1);
}

#[test]
fn a_refusal_is_forgotten_after_a_minute_with_no_answer() {
    let mut world = World::falling_back();
    world.wait(Duration::from_secs(59), &mut || None);
    assert_eq!(world.machine.fall_back(), Some(1));
    world.wait(Duration::from_secs(6), &mut || None);
    assert!(!world.machine.is_refused() && world.machine.wake_at().is_none());
}

#[test]
fn a_refused_certificate_is_offered_again_at_least_every_five_seconds() {
    let mut world = World::falling_back();
    for _ in 0..60 {
        world.wait(Duration::from_secs(1), &mut || Some(true));
        assert!(world.now - world.refused_at[&2] < Duration::from_secs(5));
    }
}

#[test]
fn the_three_latest_keys_are_kept_and_the_proven_one() {
    let mut world = World::falling_back();
    for _ in 0..5 {
        world.renew(false);
    }
    let kept: Vec<_> = world.keys.ends(world.current, LIMIT).iter().map(|key| key.0).collect();
    assert_eq!(kept, [6, 5, 4, 1]);
}

#[test]
fn a_late_reply_on_an_old_connection_does_not_turn_the_proof_back() {
    let mut world = World::new();
    world.renew(true);
    world.dial(&mut || true);
    world.machine.verdict(1, &Verdict::Accepted, world.now);
    assert_eq!((world.machine.proven(), world.machine.fall_back()), (Some(2), None));
}

struct NamesSeed(u64);

impl Drop for NamesSeed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed is {}", self.0);
        }
    }
}

const LIMIT: Duration = Duration::from_secs(100);

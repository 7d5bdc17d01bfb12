//! The decisions, with no I/O and no clock. A certificate is known by the number of its chain.

use std::time::Duration;

use tokio::time::Instant;

use crate::tls::verdict::Verdict;

#[derive(Debug)]
pub(super) struct Machine {
    current: u64,
    state: State,
    /// Newest first.
    earlier: Vec<EarlierKey>,
    proof: Option<Proof>,
    first_pause: Duration,
    jitter: fastrand::Rng,
}

/// What the server makes of the current certificate.
#[derive(Clone, Copy, Debug)]
enum State {
    /// With the refusal of the certificate before it, if that still stood.
    Untested(Option<Refusal>),
    /// It has accepted it, or at least has not objected.
    Accepted,
    Refused(Refusal),
    FallingBack(Refusal, u64),
}

#[derive(Clone, Copy, Debug)]
struct Refusal {
    latest: Instant,
    /// The tests in a row since then that ended with no verdict.
    inconclusive: u8,
    pause: Duration,
    next_test: Instant,
}

#[derive(Clone, Copy, Debug)]
struct EarlierKey {
    chain: u64,
    until: Instant,
    refused_at: Option<Instant>,
}

/// The certificate that the server has last accepted in so many words.
#[derive(Clone, Copy, Debug)]
struct Proof {
    chain: u64,
    is_since_refused: bool,
}

/// The certificate for a dial.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Choice {
    Current,
    Earlier(u64),
    /// That depends on a test of this one.
    AfterTest(u64),
}

/// What is worth a line in the log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Change {
    Refuses,
    Accepts,
    StopsObjecting,
    FallsBack,
    RunsOut,
}

/// The events.
impl Machine {
    /// `proven` is what another client has learned of this server.
    pub(super) fn new(falls_back: bool, proven: Option<u64>, seed: u64) -> Self {
        Self {
            current: 0,
            state: State::Untested(None),
            earlier: Vec::new(),
            proof: proven.map(|chain| Proof { chain, is_since_refused: false }),
            // Without a fall-back, the calls themselves try the current certificate.
            first_pause: if falls_back { FIRST_PAUSE } else { LONGEST_PAUSE },
            jitter: fastrand::Rng::with_seed(seed),
        }
    }

    /// `earlier` has the keys that may be fallen back to, newest first, each with its end. A fall-back
    /// ends even if the certificate is the same, since the new trust may revoke its key.
    pub(super) fn new_generation(&mut self, current: u64, earlier: &[(u64, Instant)]) {
        let mut keys = Vec::new();
        for &(chain, until) in earlier {
            keys.push(EarlierKey { chain, until, refused_at: self.refused_at(chain) });
        }
        self.earlier = keys;
        let refusal = self.refusal();
        if current != self.current {
            self.current = current;
            self.state = State::Untested(refusal.map(|it| Refusal { inconclusive: 0, ..it }));
        } else if let State::FallingBack(refusal, _) = self.state {
            self.state = State::Refused(refusal);
        }
    }

    /// An earlier key has turned out to end sooner, as when it is revoked.
    pub(super) fn key_ends(&mut self, chain: u64, until: Instant) {
        if let Some(key) = self.earlier.iter_mut().find(|key| key.chain == chain) {
            key.until = key.until.min(until);
        }
    }

    /// What any connection has shown.
    pub(super) fn verdict(
        &mut self,
        chain: u64,
        verdict: &Verdict,
        now: Instant,
    ) -> Option<Change> {
        self.update_proof(chain, verdict);
        if chain != self.current {
            match verdict {
                Verdict::Accepted => self.set_refused_at(chain, None),
                Verdict::Refused(_) => self.earlier_refused(chain, now),
                Verdict::Inconclusive => {}
            }
            return None;
        }
        match verdict {
            Verdict::Accepted => {
                let change = self.is_refused().then_some(Change::Accepts);
                self.state = State::Accepted;
                change
            }
            Verdict::Refused(_) => self.current_refused(now),
            Verdict::Inconclusive => self.current_inconclusive(),
        }
    }

    /// What a test has shown. Only a test begins a fall-back: the server may have dropped the CA since
    /// it last accepted that key.
    pub(super) fn tested(&mut self, chain: u64, verdict: &Verdict, now: Instant) -> Option<Change> {
        let change = self.verdict(chain, verdict, now);
        let key = self.earlier.iter().find(|key| key.chain == chain && key.until > now);
        let (Some(key), State::Refused(refusal)) = (key, self.state) else { return change };
        let is_usable = match verdict {
            Verdict::Accepted => true,
            Verdict::Refused(_) => false,
            Verdict::Inconclusive => key.refused_at.is_none(),
        };
        if !is_usable {
            self.earlier_refused(chain, now);
            return None;
        }
        self.state = State::FallingBack(refusal, chain);
        Some(Change::FallsBack)
    }

    pub(super) fn advance(&mut self, now: Instant) -> Option<Change> {
        if self.refusal().is_some_and(|refusal| now >= refusal.latest + FORGET_AFTER) {
            self.state = State::Untested(None);
        }
        if let State::FallingBack(refusal, _) = self.state
            && self.fall_back_end().is_none_or(|end| now >= end)
        {
            self.state = State::Refused(refusal);
            return Some(Change::RunsOut);
        }
        None
    }

    fn update_proof(&mut self, chain: u64, verdict: &Verdict) {
        match (verdict, &mut self.proof) {
            // The first reply on an old connection can come after that on a new one.
            (Verdict::Accepted, Some(proof)) if chain < proof.chain && !proof.is_since_refused => {}
            (Verdict::Accepted, _) => self.proof = Some(Proof { chain, is_since_refused: false }),
            (Verdict::Refused(_), Some(proof)) => proof.is_since_refused |= proof.chain == chain,
            (Verdict::Refused(_), None) | (Verdict::Inconclusive, _) => {}
        }
    }

    fn current_refused(&mut self, now: Instant) -> Option<Change> {
        let change = (!self.is_refused()).then_some(Change::Refuses);
        let pause = self.first_pause;
        let first = Refusal { latest: now, inconclusive: 0, pause, next_test: now + pause };
        let refusal =
            self.refusal().map_or(first, |it| Refusal { latest: now, inconclusive: 0, ..it });
        self.state = match self.fall_back() {
            Some(chain) => State::FallingBack(refusal, chain),
            None => State::Refused(refusal),
        };
        change
    }

    /// Some servers that accept us just close, so a refusal cannot always wait for a word.
    fn current_inconclusive(&mut self) -> Option<Change> {
        if let Some(refusal) = self.refusal_mut() {
            refusal.inconclusive += 1;
            if refusal.inconclusive < INCONCLUSIVE_TO_END_A_REFUSAL {
                return None;
            }
        }
        let change = self.is_refused().then_some(Change::StopsObjecting);
        self.state = State::Accepted;
        change
    }

    fn set_refused_at(&mut self, chain: u64, time: Option<Instant>) {
        if let Some(key) = self.earlier.iter_mut().find(|key| key.chain == chain) {
            key.refused_at = time;
        }
    }

    fn earlier_refused(&mut self, chain: u64, now: Instant) {
        self.set_refused_at(chain, Some(now));
        if let State::FallingBack(refusal, in_use) = self.state
            && in_use == chain
        {
            self.state = State::Refused(refusal);
        }
    }
}

/// The outputs.
impl Machine {
    pub(super) fn choice(&self, now: Instant) -> Choice {
        match self.state {
            State::Accepted => Choice::Current,
            State::Untested(_) if self.has_earlier_key(now) => Choice::AfterTest(self.current),
            State::Untested(_) => Choice::Current,
            State::FallingBack(_, chain) if self.fall_back_end().is_some_and(|end| now < end) => {
                Choice::Earlier(chain)
            }
            // With no key left to test, the caller gets the server's own refusal.
            State::FallingBack(..) | State::Refused(_) => {
                self.best_earlier_key(now).map_or(Choice::Current, Choice::AfterTest)
            }
        }
    }

    /// Whether to test the current certificate now, though no dial waits for it. Without that, a
    /// refusal would stand for ever at a server that gets no more calls.
    pub(super) fn take_due_test(&mut self, now: Instant) -> bool {
        let jitter = 1.0 + self.jitter.f64();
        let Some(refusal) = self.refusal_mut().filter(|refusal| now >= refusal.next_test) else {
            return false;
        };
        refusal.pause = (refusal.pause * 2).min(LONGEST_PAUSE);
        refusal.next_test = now + refusal.pause.mul_f64(jitter);
        true
    }

    /// `None` while only another event can change anything.
    pub(super) fn wake_at(&self) -> Option<Instant> {
        let next_test = self.refusal()?.next_test;
        Some(self.fall_back_end().map_or(next_test, |end| end.min(next_test)))
    }

    pub(super) fn current(&self) -> u64 {
        self.current
    }

    pub(super) fn is_refused(&self) -> bool {
        matches!(self.state, State::Refused(_) | State::FallingBack(..))
    }

    pub(super) fn fall_back(&self) -> Option<u64> {
        match self.state {
            State::FallingBack(_, chain) => Some(chain),
            State::Untested(_) | State::Accepted | State::Refused(_) => None,
        }
    }

    /// The key that must be kept, however many renewals follow it.
    pub(super) fn proven(&self) -> Option<u64> {
        self.proof.map(|proof| proof.chain)
    }

    pub(super) fn has_earlier_key(&self, now: Instant) -> bool {
        self.earlier.iter().any(|key| key.until > now)
    }

    pub(super) fn end_of(&self, chain: u64) -> Option<Instant> {
        self.earlier.iter().find(|key| key.chain == chain).map(|key| key.until)
    }

    fn fall_back_end(&self) -> Option<Instant> {
        self.end_of(self.fall_back()?)
    }

    /// The proven one, or else the newest.
    fn best_earlier_key(&self, now: Instant) -> Option<u64> {
        let mut best = None;
        for key in &self.earlier {
            let is_open = key.until > now && key.refused_at.is_none_or(|at| now >= at + RECENT);
            if is_open && (best.is_none() || Some(key.chain) == self.proven()) {
                best = Some(key.chain);
            }
        }
        best
    }

    fn refused_at(&self, chain: u64) -> Option<Instant> {
        if chain == self.current && self.is_refused() {
            return self.refusal().map(|refusal| refusal.latest);
        }
        self.earlier.iter().find(|key| key.chain == chain)?.refused_at
    }

    fn refusal(&self) -> Option<Refusal> {
        match self.state {
            State::Untested(refusal) => refusal,
            State::Refused(refusal) | State::FallingBack(refusal, _) => Some(refusal),
            State::Accepted => None,
        }
    }

    fn refusal_mut(&mut self) -> Option<&mut Refusal> {
        match &mut self.state {
            State::Untested(refusal) => refusal.as_mut(),
            State::Refused(refusal) | State::FallingBack(refusal, _) => Some(refusal),
            State::Accepted => None,
        }
    }
}

const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// Jitter adds up to as much again, which stays under 5 s.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// For this long, an earlier certificate that was refused is not tested again.
const RECENT: Duration = Duration::from_secs(5);
const FORGET_AFTER: Duration = Duration::from_secs(60);
const INCONCLUSIVE_TO_END_A_REFUSAL: u8 = 3;

//! Judges the servers' records and the calls' outcomes, in constant memory.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex};

use freshtls::testing::Seen;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Violation {
    /// A certificate or token that was superseded before the call began.
    Stale,
    /// A failure with no server fault during the call.
    Unexplained,
    AppliedTwice,
}

/// What a call says of itself, so that a server's record can be judged alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tag {
    /// Unique within a lane.
    pub(crate) id: u64,
    pub(crate) write: bool,
    /// The versions that were current when the call began.
    pub(crate) certificate: u64,
    pub(crate) token: u64,
    /// How long the server takes, so that some calls span a rotation.
    pub(crate) hold_ms: u64,
}

impl Tag {
    /// The tag and token version of a request. `None` for the client's own pings.
    pub(crate) fn of(seen: &Seen) -> Option<(Self, Option<u64>)> {
        let version = |token: &str| token.strip_prefix("token-")?.parse().ok();
        if seen.method.is_empty() {
            let body: Value = serde_json::from_slice(&seen.body).unwrap();
            let token = body["AuthToken"].as_str().and_then(version);
            return Some((Self::parse(body["Tag"].as_str()?), token));
        }
        let token = seen.headers.get("x-consul-token").or(seen.headers.get("x-vault-token"));
        let token = token.and_then(|token| version(token.to_str().unwrap()));
        Some((Self::parse(seen.target.rsplit('/').next().unwrap()), token))
    }

    fn parse(text: &str) -> Self {
        let mut numbers = text.split('-').map(|number| number.parse::<u64>().unwrap());
        let [id, write, certificate, token, hold_ms] = [(); 5].map(|()| numbers.next().unwrap());
        Self { id, write: write == 1, certificate, token, hold_ms }
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, write, certificate, token, hold_ms } = *self;
        write!(f, "{id}-{}-{certificate}-{token}-{hold_ms}", u8::from(write))
    }
}

/// The counts of a whole run.
#[derive(Default)]
pub(crate) struct Tally {
    counts: Mutex<BTreeMap<&'static str, u64>>,
    /// How many of each kind, and the first few.
    violations: Mutex<BTreeMap<Violation, (u64, Vec<String>)>>,
}

impl Tally {
    pub(crate) fn count(&self, what: &'static str) {
        *self.counts.lock().unwrap().entry(what).or_default() += 1;
    }

    pub(crate) fn get(&self, what: &str) -> u64 {
        self.counts.lock().unwrap().get(what).copied().unwrap_or(0)
    }

    pub(crate) fn violations(&self) -> Vec<Violation> {
        self.violations.lock().unwrap().keys().copied().collect()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, count) in self.counts.lock().unwrap().iter() {
            writeln!(f, "{count:>9} {what}")?;
        }
        let violations = self.violations.lock().unwrap();
        writeln!(f, "{:>9} violations", violations.values().map(|kind| kind.0).sum::<u64>())?;
        violations.iter().try_for_each(|(kind, (count, examples))| {
            writeln!(f, "{count:>9} {kind:?}, such as\n{}", examples.join("\n"))
        })
    }
}

/// The judge of one lane.
pub(crate) struct Oracle {
    lane: String,
    pub(crate) tally: Arc<Tally>,
    /// The latest serials with their versions, newest first.
    serials: Mutex<VecDeque<(String, u64)>>,
    /// A ring that holds the id of each recent write at that id's place.
    applied: Mutex<Vec<u64>>,
}

impl Oracle {
    pub(crate) fn new(lane: &str, tally: Arc<Tally>) -> Self {
        let applied = Mutex::new(vec![0; REMEMBERED_CALLS]);
        Self { lane: lane.into(), tally, serials: Mutex::default(), applied }
    }

    /// Must come before the certificate is written, since a server may see it at once.
    pub(crate) fn issued(&self, serial: &str) {
        let mut serials = self.serials.lock().unwrap();
        let version = serials.front().map_or(1, |(_, version)| version + 1);
        serials.push_front((serial.into(), version));
        serials.truncate(REMEMBERED_SERIALS);
    }

    /// `None` for a certificate that is long gone, or should never have been loaded.
    pub(crate) fn version(&self, serial: &str) -> Option<u64> {
        let serials = self.serials.lock().unwrap();
        serials.iter().find(|(known, _)| known == serial).map(|(_, version)| *version)
    }

    /// A write counts as applied once a server has it, whatever becomes of the reply.
    pub(crate) fn judge_record(&self, client: impl fmt::Debug, seen: &Seen) {
        let Some((tag, token)) = Tag::of(seen) else { return };
        self.tally.count("records judged");
        let certificate = self.version(&seen.serial);
        if certificate < Some(tag.certificate) || token < Some(tag.token) {
            let what = format!("{client:?} {tag:?} had {certificate:?} and token {token:?}");
            self.report(Violation::Stale, &what);
        }
        if tag.write {
            let place = &mut self.applied.lock().unwrap()[tag.id as usize % REMEMBERED_CALLS];
            // A write too old to be judged is not given the benefit of the doubt.
            if *place >= tag.id {
                self.report(Violation::AppliedTwice, &format!("{client:?} {tag:?} after {place}"));
            }
            *place = tag.id.max(*place);
        }
    }

    /// Servers echo the tag, so another call's reply is told apart. No fault excuses that.
    pub(crate) fn judge_outcome(
        &self,
        client: impl fmt::Debug,
        tag: Tag,
        outcome: Result<String, String>,
        during_fault: bool,
    ) {
        match outcome {
            Ok(echo) if echo == tag.to_string() => self.tally.count("calls answered"),
            Err(_) if during_fault && tag.write => self.tally.count("failed writes, explained"),
            Err(_) if during_fault => self.tally.count("failed reads, explained"),
            wrong => self.report(Violation::Unexplained, &format!("{client:?} {tag:?}: {wrong:?}")),
        }
    }

    fn report(&self, violation: Violation, what: &str) {
        let mut violations = self.tally.violations.lock().unwrap();
        let (count, examples) = violations.entry(violation).or_default();
        *count += 1;
        if examples.len() < 5 {
            examples.push(format!("          {}: {what}", self.lane));
        }
    }
}

const REMEMBERED_CALLS: usize = 1 << 15;
const REMEMBERED_SERIALS: usize = 128;

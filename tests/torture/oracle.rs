//! Judges the servers' records and the calls' outcomes, in constant memory.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use freshtls::testing::Seen;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Violation {
    /// A certificate or token that was superseded before the call began.
    Stale,
    /// A failure with no server fault during the call.
    Unexplained,
    /// A failure during a fault that should not have touched the call.
    Spread,
    AppliedTwice,
    /// A certificate whose successor was written longer than `ROTATION_BOUND` before the call.
    Late,
    /// A well-behaved call that failed, although every server was well.
    Harmed,
    /// A well-behaved call that got no answer in time, although a server was well.
    Blocked,
    /// A revoked or distrusted client that kept its connection, or was served on a new one. Or a
    /// revoked or expired server that got a new request.
    Admitted,
    /// A large head that got the wrong status, or none.
    Misjudged,
}

/// What the servers' faults may explain of one call.
#[derive(Clone, Copy)]
pub(crate) enum Excuse {
    NoFault,
    Untouched,
    Touched,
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
    /// The version that had been on disk for long enough to be in use.
    pub(crate) overdue: u64,
    /// When the server is to answer, by [`clock_ms`], so that some calls span a rotation.
    pub(crate) answer_at: u64,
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
        let path = seen.target.split('?').next().unwrap();
        Some((Self::parse(path.rsplit('/').next().unwrap()), token))
    }

    pub(crate) async fn until_answer_is_due(self) {
        if let Some(left @ 1..) = self.answer_at.checked_sub(clock_ms()) {
            tokio::time::sleep(Duration::from_millis(left)).await;
        }
    }

    pub(crate) fn parse(text: &str) -> Self {
        let mut numbers = text.split('-').map(|number| number.parse::<u64>().unwrap());
        let [id, write, certificate, token, overdue, answer_at] =
            [(); 6].map(|()| numbers.next().unwrap());
        Self { id, write: write == 1, certificate, token, overdue, answer_at }
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, write, certificate, token, overdue, answer_at } = *self;
        write!(f, "{id}-{}-{certificate}-{token}-{overdue}-{answer_at}", u8::from(write))
    }
}

pub(crate) fn clock_ms() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_millis() as u64
}

/// The counts of a whole run.
#[derive(Default)]
pub(crate) struct Tally {
    counts: Mutex<BTreeMap<&'static str, u64>>,
    violations: Mutex<BTreeMap<Violation, Cases>>,
}

/// The violations of one kind.
#[derive(Default)]
struct Cases {
    /// How many in each setting.
    counts: BTreeMap<String, u64>,
    /// The first few of each setting.
    examples: Vec<String>,
}

impl Tally {
    pub(crate) fn count(&self, what: &'static str) {
        *self.counts.lock().unwrap().entry(what).or_default() += 1;
    }

    pub(crate) fn keep_highest(&self, what: &'static str, value: u64) {
        let mut counts = self.counts.lock().unwrap();
        let highest = counts.entry(what).or_default();
        *highest = value.max(*highest);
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
        let total: u64 = violations.values().flat_map(|cases| cases.counts.values()).sum();
        writeln!(f, "{total:>9} violations")?;
        for (kind, cases) in violations.iter() {
            for (setting, count) in &cases.counts {
                writeln!(f, "{count:>9} {kind:?}: {setting}")?;
            }
            writeln!(f, "          such as\n{}", cases.examples.join("\n"))?;
        }
        Ok(())
    }
}

/// The judge of one lane or site.
pub(crate) struct Oracle {
    lane: String,
    pub(crate) tally: Arc<Tally>,
    /// The latest certificates, newest first.
    serials: Mutex<VecDeque<Written>>,
    /// A ring that holds the id of each recent write at that id's place.
    applied: Mutex<Vec<u64>>,
}

struct Written {
    serial: String,
    version: u64,
    at: Instant,
    has_arrived: bool,
}

impl Oracle {
    pub(crate) fn new(lane: &str, tally: Arc<Tally>) -> Self {
        let applied = Mutex::new(vec![0; REMEMBERED_CALLS]);
        Self { lane: lane.into(), tally, serials: Mutex::default(), applied }
    }

    /// Must come before the certificate is written, since a server may see it at once.
    pub(crate) fn issued(&self, serial: &str) {
        let (version, mut serials) = (self.next_version(), self.serials.lock().unwrap());
        let (serial, at) = (serial.into(), Instant::now());
        // The first is loaded before any call is made.
        serials.push_front(Written { serial, version, at, has_arrived: version == 1 });
        serials.truncate(REMEMBERED_SERIALS);
    }

    /// `None` for a certificate that is long gone, or should never have been loaded.
    pub(crate) fn version(&self, serial: &str) -> Option<u64> {
        let serials = self.serials.lock().unwrap();
        serials.iter().find(|known| known.serial == serial).map(|known| known.version)
    }

    pub(crate) fn next_version(&self) -> u64 {
        self.serials.lock().unwrap().front().map_or(1, |newest| newest.version + 1)
    }

    /// The newest version that no call may go without by now.
    pub(crate) fn overdue(&self) -> u64 {
        let serials = self.serials.lock().unwrap();
        serials.iter().find(|known| known.at.elapsed() > ROTATION_BOUND).map_or(0, |it| it.version)
    }

    fn note_arrival(&self, serial: &str) {
        let mut serials = self.serials.lock().unwrap();
        if let Some(known) = serials.iter_mut().find(|known| known.serial == serial)
            && !std::mem::replace(&mut known.has_arrived, true)
        {
            let took = known.at.elapsed().as_millis() as u64;
            self.tally.keep_highest("ms from a write to a server, at most", took);
        }
    }

    /// A write counts as applied once a server has it, whatever becomes of the reply.
    /// `refused` is the newest certificate that this server has refused in a lane that falls back.
    pub(crate) fn judge_record(&self, seen: &Seen, refused: u64) {
        let Some((tag, token)) = Tag::of(seen) else { return };
        self.tally.count("records judged");
        if seen.target.contains("wait=") && !seen.target.contains("wait=60s") {
            self.tally.count("long polls sent again");
        }
        self.note_arrival(&seen.serial);
        let certificate = self.version(&seen.serial);
        let is_old = certificate < Some(tag.certificate);
        if is_old && refused >= tag.certificate && certificate.is_some() && token >= Some(tag.token)
        {
            self.tally.count("calls that fell back");
        } else if is_old || token < Some(tag.token) {
            let what = format!("{tag:?} had {certificate:?} and token {token:?}");
            self.report(Violation::Stale, &what);
        } else if certificate < Some(tag.overdue) {
            self.report(Violation::Late, &format!("{tag:?} had {certificate:?}"));
        }
        self.judge_write(tag);
    }

    /// `serial` was presented on a connection that was asked for while `current` was in use.
    pub(crate) fn judge_certificate(&self, current: u64, serial: &str) {
        let presented = self.version(serial);
        if presented < Some(current) {
            self.report(Violation::Stale, &format!("{presented:?} in place of {current}"));
        }
    }

    pub(crate) fn judge_write(&self, tag: Tag) {
        if tag.write {
            let place = &mut self.applied.lock().unwrap()[tag.id as usize % REMEMBERED_CALLS];
            // A write too old to be judged is not given the benefit of the doubt.
            if *place >= tag.id {
                self.report(Violation::AppliedTwice, &format!("{tag:?} after {place}"));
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
        excuse: Excuse,
    ) {
        let what = |outcome| format!("{client:?} {tag:?}: {outcome:?}");
        match (&outcome, excuse) {
            (Ok(echo), _) if *echo == tag.to_string() => self.tally.count("calls answered"),
            (Err(_), Excuse::Touched) if tag.write => self.tally.count("failed writes, explained"),
            (Err(_), Excuse::Touched) => self.tally.count("failed reads, explained"),
            (Err(_), Excuse::Untouched) => self.report(Violation::Spread, &what(outcome)),
            _ => self.report(Violation::Unexplained, &what(outcome)),
        }
    }

    fn report(&self, violation: Violation, what: &str) {
        self.report_in(&self.lane, violation, what);
    }

    /// Violations are counted by `setting`, which points to their cause.
    pub(crate) fn report_in(&self, setting: &str, violation: Violation, what: &str) {
        let mut violations = self.tally.violations.lock().unwrap();
        let cases = violations.entry(violation).or_default();
        let count = cases.counts.entry(setting.into()).or_default();
        *count += 1;
        if *count <= 2 {
            cases.examples.push(format!("          {setting}: {what}"));
        }
    }
}

/// The serial in the form that a site gives to [`Oracle::issued`].
pub(crate) fn serial_of(certificate: &[u8]) -> String {
    x509_parser::parse_x509_certificate(certificate).unwrap().1.raw_serial_as_string()
}

/// Wide enough for a debug build on a busy machine. The report has the real figure.
pub(crate) const ROTATION_BOUND: Duration = Duration::from_secs(10);
const REMEMBERED_CALLS: usize = 1 << 15;
const REMEMBERED_SERIALS: usize = 128;

//! Puts a plan's problems into words, with the names and errors that the planner never saw.

use x509_parser::prelude::{FromDer, X509Name};

use super::evidence::{Evidence, Facts};
use super::job::Job;
use super::plan::action::{Hold, ListenerFault, Need, Problem, Reason, Task};
use super::plan::facts::Slot;
use super::plan::time::Time;
use super::progress::{Cause, Fault, Step};
use crate::check::probe::Observation;
use crate::check::server::to_finding;
use crate::check::stale::RELOAD_CAS;
use crate::error::call::Error;
use crate::error::printable::printable;
use crate::util::digest::Digest;
use crate::util::time::Timestamp;

pub(super) struct Explainer<'a> {
    pub(super) job: &'a Job,
    pub(super) evidence: &'a Evidence,
    pub(super) facts: &'a Facts,
    /// The latest failure of each task.
    pub(super) errors: &'a [(Task, Error)],
}

impl Explainer<'_> {
    pub(super) fn fault(&self, problem: Problem) -> Fault {
        let (step, text) = match problem {
            Problem::Failed(task) => return self.failure(task),
            Problem::UnusableFiles => return self.unusable_files(),
            Problem::TooManyIssuances => (
                Step::Issue,
                "ten certificates were issued in a short time, so the next waits a little. Fix: see \
                 in the log why each was not enough"
                    .into(),
            ),
            Problem::Held(slot, hold) => {
                let step = if matches!(hold, Hold::Paused(_)) { Step::Write } else { Step::Try };
                let leaf = self.evidence.candidates[slot as usize].as_ref().map(|it| &it.chain[0]);
                let serial = leaf.map_or("", |leaf| leaf.serial());
                (step, format!("serial {serial} is held back, as {}", self.hold(slot, hold)))
            }
            Problem::RootsPaused(until) => {
                (Step::Write, format!("the new CA file is held back, as {}", self.pause(until)))
            }
            Problem::Listener(index, fault) => (Step::Verify, self.listener(index, fault)),
            Problem::NoWayBack if self.job.issuing.is_none() => {
                (Step::RollBack, "these files are not ours to put back".into())
            }
            Problem::NoWayBack => {
                let why = "each earlier set has expired, was revoked or has a root that has since left, so the \
                           new one stays";
                (Step::RollBack, why.into())
            }
        };
        Fault { step, cause: Cause::of_problem(problem), text }
    }

    /// Why a root stays that Vault has dropped.
    pub(super) fn kept_root(&self, root: Digest, need: Need) -> String {
        let server = |index: usize| {
            let servers = self.evidence.survey.as_ref().map_or(&[][..], |it| &it.servers);
            servers.get(index).map_or("a server", |(name, _)| name)
        };
        let why = match need {
            Need::OurLeaf => "our own certificate needs it".into(),
            Need::Issuer => "one of Vault's issuers is under it".into(),
            Need::Server(index) => format!("{} serves a chain that needs it", server(index)),
            Need::SilentServer(index) => format!("{} has not shown its chain", server(index)),
            Need::Listener(index) => {
                format!("{} serves a chain that needs it", self.job.listeners[index].address)
            }
            Need::SilentListener => "a listener has not shown its chain".into(),
        };
        format!("the CA {} stays though Vault has dropped it, as {why}", self.subject(root))
    }

    pub(super) fn subject(&self, ca: Digest) -> &str {
        self.facts.pool.certificate(ca).map_or("an earlier CA", |ca| ca.shown_subject())
    }

    fn failure(&self, task: Task) -> Fault {
        let step = Step::of(task);
        let Some((_, error)) = self.errors.iter().find(|(failed, _)| *failed == task) else {
            return Fault { step, cause: Cause::Files, text: "it has failed".into() };
        };
        let mut fault = Fault::of_error(step, error);
        if task == Task::Issue(Slot::Stopgap) {
            fault.text.insert_str(0, "cannot go on renewing from the earlier issuer: ");
            fault.cause = Cause::Stopgap(error.kind());
        }
        fault
    }

    fn unusable_files(&self) -> Fault {
        let finding = match &self.evidence.sets.current.keys {
            Ok(keys) => keys.date_faults(Timestamp::now()).into_iter().next(),
            Err(finding) => Some(finding.clone()),
        };
        let text = finding.map_or("their CA is not valid now".into(), |it| it.to_string());
        Fault {
            step: Step::Write,
            cause: Cause::Files,
            text: format!("cannot use the files: {text}"),
        }
    }

    fn hold(&self, slot: Slot, hold: Hold) -> String {
        let candidate = self.evidence.candidates[slot as usize].as_ref();
        let peer = |index: usize| {
            let peer = candidate.and_then(|it| it.trial.as_ref()?.peers.get(index));
            let error = peer.and_then(|peer| peer.error.as_ref());
            (peer.map_or("a peer", |peer| &peer.name), error)
        };
        let end = self.facts.seen.current.leaf.as_ref().map_or(Time::default(), |leaf| leaf.ends);
        let end = Timestamp::from(end);
        match hold {
            Hold::Paused(until) => self.pause(until),
            Hold::NotYetValid(from) => format!(
                "this host's clock is behind Vault's, and calls it valid only from {}. Fix: correct \
                 the clock",
                Timestamp::from(from)
            ),
            Hold::EndsNoLater => format!(
                "it would not outlast the old one, which ends at {end}. Fix: give the mount an issuer \
                 that lasts longer, or our token a longer life if the role has generate_lease"
            ),
            Hold::Refused(index) => {
                let (name, error) = peer(index);
                let is_login = error.is_some_and(|error| error.status().is_some());
                let fix = if candidate.is_some_and(|it| !it.chain[0].allows_client_auth()) {
                    "set client_flag=true on the role".into()
                } else if let Some(error) = error.filter(|_| is_login) {
                    let words = error.server_message().unwrap_or(error.message());
                    format!("let the new one's CA log in with the cert method, which says: {words}")
                } else {
                    "have that peer load the CA of the new one, for which Vault needs a restart; its \
                     log has the reason"
                        .into()
                };
                format!("{name} refuses it. The old one lasts until {end}. Fix: {fix}")
            }
            Hold::NoVerdict(index) => {
                let (name, error) = peer(index);
                let why = error.map_or(NO_KNOWN_CAUSE.into(), Error::to_string);
                format!("{name} must accept it first, and has given no verdict: {why}")
            }
            Hold::Untrusted => "its issuer is above the intermediate that the CA file ends at, and would let \
                in the holders of other CAs. Fix: sign with an intermediate, or allow that (--trust root)"
                .into(),
            Hold::RootUnconfirmed => format!(
                "this host's process has not loaded its root yet. The old one lasts until {end}"
            ),
            Hold::RootIsNew(until) => format!(
                "its root is new, and other hosts have until {} to learn of it. Fix: wait, or name \
                 peers to try it on (--try-on)",
                Timestamp::from(until)
            ),
        }
    }

    fn pause(&self, until: Time) -> String {
        format!(
            "one like it did harm and was taken back. The next try is at {}. Fix: correct the role or \
             the settings. To try the same again now, send SIGHUP, or use --once --force",
            Timestamp::from(until)
        )
    }

    fn listener(&self, index: usize, fault: ListenerFault) -> String {
        let look = self.evidence.look.as_ref().and_then(|look| look.listeners.get(index));
        let Some((_, seen)) = look else { return "a listener has not been seen".into() };
        let why = || seen.outcome.as_ref().err().map(|it| to_finding(it).to_string());
        let reload = "see its log, and check that it reads these files and reloads on that signal";
        let (state, fix) = match fault {
            ListenerFault::Harmed => {
                let why = why().unwrap_or(NO_KNOWN_CAUSE.into());
                return format!("the process does worse with the new files: {why}");
            }
            ListenerFault::Silent => {
                return format!(
                    "a listener gives no answer: {}",
                    why().unwrap_or(NO_KNOWN_CAUSE.into())
                );
            }
            ListenerFault::UnfitLeaf => {
                return format!(
                    "{} serves a certificate that is not for servers, so its clients refuse it. Fix: \
                     issue another, with server_flag=true on the role",
                    seen.target.address
                );
            }
            ListenerFault::OldLeaf => {
                let serial = seen.chain.first().map_or("", |leaf| leaf.serial());
                (format!("still presents serial {serial}"), reload)
            }
            ListenerFault::NoIntermediates => {
                ("presents the new leaf without its intermediates".into(), reload)
            }
            ListenerFault::LacksCa(ca) => {
                (format!("does not accept the CA {} yet", self.subject(ca)), RELOAD_CAS)
            }
            ListenerFault::KeepsCa(subject) => {
                (format!("still accepts the CA {}", listed_name(seen, subject)), RELOAD_CAS)
            }
        };
        format!("the reload has not taken: {} {state}. Fix: {fix}", seen.target.address)
    }
}

pub(super) fn reason_text(reason: Reason) -> &'static str {
    match reason {
        Reason::NoCertificate => "there is no usable certificate",
        Reason::NotValid => "the certificate is not valid now",
        Reason::Forced => "that was asked for",
        Reason::Revoked => "Vault has revoked the certificate",
        Reason::Names => "other names are wanted",
        Reason::KeyType => "another type of key is wanted",
        Reason::Usage => "the role now gives a usage that the certificate lacks",
        Reason::Due => "it is due",
        Reason::IssuerChanged => "the issuer has changed",
    }
}

fn listed_name(seen: &Observation, subject: Digest) -> String {
    let listed = seen.hints.iter().flatten().find(|name| Digest::of(name) == subject);
    match listed.map(|name| X509Name::from_der(name)) {
        Some(Ok((_, name))) => printable(name),
        Some(Err(_)) | None => "that was removed".into(),
    }
}

const NO_KNOWN_CAUSE: &str = "the cause is not known";

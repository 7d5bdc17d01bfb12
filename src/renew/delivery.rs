//! Signals the process, and proves that it serves what is on disk.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::monitor::{Progress, Step};
use super::settings::{RenewSettings, Turn};
use super::signal::{Signal, time_until};
use crate::check::probe::{Observation, Probe};
use crate::check::server::to_finding;
use crate::check::stale::RELOAD_CAS;
use crate::check::target::Target;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::identity::certificate::Certificate;
use crate::identity::keyloader::Keyloader;
use crate::util::time::after;

pub(super) struct Delivery {
    signal: Option<Signal>,
    listeners: Vec<Target>,
    patience: Duration,
    turn: Option<Turn>,
    /// For the files that are on disk.
    signals_left: u8,
}

/// The files on disk, and those before them.
pub(super) struct Change<'a> {
    pub(super) new: &'a Keyloader,
    pub(super) old: Option<&'a Keyloader>,
    /// The process has not been told of the new ones, as far as is known.
    pub(super) is_untold: bool,
}

pub(super) enum Delivered {
    /// It serves them, or has at least been told.
    Yes,
    No,
    /// A listener does worse than it did before the signal.
    Harmful(Error),
}

/// How well a listener does for a client. Later is better.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Condition {
    Silent,
    Unverified,
    Refusing,
    Working,
}

struct Look {
    condition: Condition,
    /// Why it does not work, if it does not.
    trouble: Option<Finding>,
    /// How what it serves differs from the files.
    stale: Option<Finding>,
}

impl Delivery {
    pub(super) fn new(settings: &RenewSettings) -> Result<Self, Error> {
        Ok(Self {
            signal: Signal::of(settings),
            listeners: settings.targets(&settings.verify)?,
            patience: settings.verify_timeout.unwrap_or(Duration::from_secs(10)),
            turn: settings.turn.as_ref().map(|turn| turn.value),
            signals_left: MAX_SIGNALS,
        })
    }

    /// For new files, or because an operator asks.
    pub(super) fn start_over(&mut self) {
        self.signals_left = MAX_SIGNALS;
    }

    pub(super) async fn deliver(&mut self, change: &Change<'_>, progress: &Progress) -> Delivered {
        let before = self.look(change).await;
        // A listener that asks for no certificate does not show whether it has the new CA file.
        let is_unseen = change.is_untold
            && (self.listeners.is_empty()
                || change.old.is_some_and(|old| leaf_of(old) == leaf_of(change.new)));
        let mut verdict = judge(&before, &before);
        // A process that is starting may die of SIGHUP, and will read the files anyway.
        let is_up = self.listeners.is_empty()
            || before.iter().any(|look| look.condition > Condition::Silent);
        let mut is_told = !is_unseen || self.signal.is_none();
        while is_up
            && self.signals_left > 0
            && (!is_told || verdict.as_ref().is_err_and(|it| it.fault() == Fault::Stale))
        {
            let Some(signal) = &self.signal else { break };
            self.wait_for_turn(change).await;
            let sent = signal.send().await;
            if sent.as_ref().is_err_and(|error| !error.may_have_been_processed()) {
                progress.check(Step::Signal, sent);
                return Delivered::No;
            }
            self.signals_left -= 1;
            if let Some(what) = progress.check(Step::Signal, sent) {
                progress.done(Step::Signal, what);
                is_told = true;
            }
            let last = self.await_reload(change, &before).await;
            if let Some(finding) = harm(&before, &last) {
                return Delivered::Harmful(Error::diagnosed(
                    ErrorKind::Unconfirmed,
                    "the process does worse with the new files",
                    finding,
                ));
            }
            verdict = judge(&before, &last);
            if !is_told {
                sleep(Duration::from_secs(1)).await;
            }
        }
        let verdict = verdict.map_err(|finding| {
            Error::diagnosed(ErrorKind::Unconfirmed, "the reload has not taken", finding)
        });
        let is_news = change.is_untold || progress.is_failing(Step::Verify);
        if progress.check(Step::Verify, verdict).is_none() {
            return Delivered::No;
        }
        if let Some(leaf) = leaf_of(change.new).filter(|_| is_news && !self.listeners.is_empty()) {
            progress
                .done(Step::Verify, format_args!("each listener serves serial {}", leaf.serial()));
        }
        if !is_told {
            return Delivered::No;
        }
        progress.clear(Step::Signal);
        Delivered::Yes
    }

    /// Tells the process of files that were put back, even if it is silent.
    pub(super) async fn signal_at_once(&self, progress: &Progress) {
        if let Some(signal) = &self.signal
            && let Some(what) = progress.check(Step::Signal, signal.send().await)
        {
            progress.done(Step::Signal, what);
        }
    }

    async fn wait_for_turn(&self, change: &Change<'_>) {
        let Some(turn) = self.turn else { return };
        let in_use = change.old.unwrap_or(change.new).current().not_after();
        let pause = time_until(turn, self.patience, SystemTime::now());
        // A turn must not hold a renewal until it is too late.
        if in_use.remaining().is_some_and(|left| left > pause + self.patience) {
            sleep(pause).await;
        }
    }

    /// Old workers of a server can answer for a moment, so one good look is not enough.
    async fn await_reload(&self, change: &Change<'_>, before: &[Look]) -> Vec<Look> {
        let (end, mut good_in_a_row) = (after(self.patience), 0);
        loop {
            sleep(LOOK_GAP).await;
            let looks = self.look(change).await;
            good_in_a_row = if judge(before, &looks).is_ok() { good_in_a_row + 1 } else { 0 };
            if good_in_a_row == GOOD_LOOKS || (good_in_a_row == 0 && Instant::now() >= end) {
                return looks;
            }
        }
    }

    async fn look(&self, change: &Change<'_>) -> Vec<Look> {
        join_all(self.listeners.iter().map(|listener| self.look_at(listener, change))).await
    }

    async fn look_at(&self, listener: &Target, change: &Change<'_>) -> Look {
        let seen = observe(listener, change.new, self.patience).await;
        let mut condition = condition(&seen);
        // It may not know the new files' CA yet, and still work for everybody else.
        if let Some(old) = change.old.filter(|_| condition == Condition::Refusing)
            && observe(listener, old, self.patience).await.accepts() == Some(true)
        {
            condition = Condition::Working;
        }
        Look {
            condition,
            trouble: seen.outcome.as_ref().err().map(to_finding),
            stale: difference(&seen, change),
        }
    }
}

/// Connects as `keys`. An agent's port may be named by its role, as our own certificate is.
pub(super) async fn observe(target: &Target, keys: &Keyloader, timeout: Duration) -> Observation {
    let names = leaf_of(keys).map(|leaf| leaf.dns_names().to_vec()).unwrap_or_default();
    let region =
        names.iter().find_map(|name| Some(name.strip_suffix(".nomad")?.split_once('.')?.1));
    let role_suffix = [".nomad", ".consul"]
        .into_iter()
        .find(|suffix| names.iter().any(|name| name.ends_with(suffix)));
    Probe { keys, region: region.unwrap_or("global"), timeout }
        .observe(&Target { role_suffix, ..target.clone() })
        .await
}

fn leaf_of(keys: &Keyloader) -> Option<Certificate> {
    keys.current().leaf().cloned()
}

fn condition(seen: &Observation) -> Condition {
    match seen.accepts() {
        Some(true) => Condition::Working,
        _ if seen.is_verified => Condition::Refusing,
        _ if seen.chain.is_empty() => Condition::Silent,
        _ => Condition::Unverified,
    }
}

fn difference(seen: &Observation, change: &Change<'_>) -> Option<Finding> {
    let (files, served, server) = (change.new.current(), seen.chain.first()?, &seen.target.address);
    let stale = |cause: String, fix| {
        Some(Finding::critical(Fault::Stale, format!("{server} {cause}"), fix))
    };
    let fix = "see its log, and check that it reads these files and reloads on that signal";
    if Some(served) != files.leaf() {
        return stale(format!("still presents serial {}", served.serial()), fix);
    } else if !files.path().iter().all(|issuer| seen.chain.contains(issuer)) {
        return stale("presents the new leaf without its intermediates".into(), fix);
    }
    let is_named = |root: &&Certificate| {
        seen.hints.iter().flatten().any(|subject| subject == root.raw_subject())
    };
    let old = change.old.map(Keyloader::current);
    let mut removed = old
        .iter()
        .flat_map(|old| old.roots())
        .filter(|root| files.roots().all(|kept| kept.subject() != root.subject()));
    // If it names none of ours, its clients have another CA file.
    files.roots().find(is_named)?;
    if let Some(root) = files.roots().find(|root| !is_named(root)) {
        return stale(format!("does not accept the CA {} yet", root.subject()), RELOAD_CAS);
    }
    stale(format!("still accepts the CA {}", removed.find(is_named)?.subject()), RELOAD_CAS)
}

fn harm(before: &[Look], now: &[Look]) -> Option<Finding> {
    before.iter().zip(now).find(|(before, now)| now.condition < before.condition)?.1.trouble.clone()
}

/// Whether each listener serves the files, and does no worse than `before`.
fn judge(before: &[Look], now: &[Look]) -> Result<(), Finding> {
    let silent = || now.iter().find(|look| look.condition == Condition::Silent)?.trouble.clone();
    now.iter()
        .find_map(|look| look.stale.clone())
        .or_else(silent)
        .or_else(|| harm(before, now))
        .map_or(Ok(()), Err)
}

const MAX_SIGNALS: u8 = 3;
const GOOD_LOOKS: u8 = 3;
const LOOK_GAP: Duration = Duration::from_millis(200);

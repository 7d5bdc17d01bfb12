//! One seed's story: the operator's steps and the faults in any order, and then peace.

use std::rc::Rc;

use super::host::Host;
use super::process::CertificateSet;
use super::rules::Rule;
use super::vault::{Layout, Listing, NEVER, end_of};
use super::world::World;
use crate::cli::renew::plan::facts::{Acceptance, FileState};
use crate::cli::renew::plan::time::Time;

#[derive(Clone, Copy, Debug)]
enum Event {
    AddIssuer,
    AddDefaultIssuer,
    ChangeDefault,
    RestartVault,
    Hangup,
    Force,
    Revoke,
    ReplaceFiles,
    ChangeLifetime,
    ChangeFurtherCas,
    /// From here on, events may keep Vault from issuing a leaf that is accepted.
    AddIssuerWithoutRoot,
    DeleteIssuer,
    ReplaceIssuer,
    Seal,
    CutListing,
    LoseReplies,
    DenyStopgaps,
    HarmfulRole,
    ClientFlag,
    DeadSecret,
    FailingCommand,
    DeafListener,
    ClosedListener,
    ProcessDown,
    DownAfterReload,
    FullDisk,
    CutFurtherCas,
    CutLeaf,
    CutCaFile,
    ClockJump,
}

impl World {
    pub(super) fn play(&mut self) -> Result<(), Rule> {
        for _ in 0..self.rng.u8(3..11) {
            // Half of them come in the middle of what the last one has set off.
            let longest = if self.rng.bool() { 1_500 } else { self.lifetime / 4 };
            let at = Time(self.now.0 + self.rng.i64(0..longest));
            self.run_until(at)?;
            let event =
                EVENTS[self.rng.usize(..if self.is_calm { CALM_EVENTS } else { EVENTS.len() })];
            let index = self.rng.usize(..self.hosts.len());
            if self.is_traced {
                println!("{} -- {event:?} on host {index}", self.now.0);
            }
            self.happen(event, index);
            self.wake_hosts();
        }
        let at = Time(self.now.0 + self.rng.i64(0..self.lifetime * 3 / 4));
        self.run_until(at)?;
        self.end_faults();
        self.converge()
    }

    fn happen(&mut self, event: Event, index: usize) {
        let Self { rng, vault, now, .. } = self;
        let host = &mut self.hosts[index];
        let issuer = rng.usize(..vault.issuers.len());
        let listener = rng.usize(..host.process.listeners.len());
        match event {
            Event::AddIssuer => {
                vault.add_issuer(rng.bool());
            }
            Event::AddDefaultIssuer | Event::ReplaceIssuer => {
                vault.issuers[vault.default].is_listed = matches!(event, Event::AddDefaultIssuer);
                vault.add_issuer(rng.bool());
                vault.default = vault.issuers.len() - 1;
            }
            Event::AddIssuerWithoutRoot => {
                let is_root = vault.layout == Layout::Roots;
                vault.add_issuer(true).has_root = is_root;
            }
            Event::ChangeDefault if vault.issuers[issuer].is_listed => vault.default = issuer,
            Event::DeleteIssuer if issuer != vault.default => {
                vault.issuers[issuer].is_listed = false
            }
            Event::ChangeDefault | Event::DeleteIssuer => {}
            Event::RestartVault => self.hosts[0].start_process(),
            Event::Hangup => host.is_hangup_pending = true,
            Event::Force => {
                host.restart_renew(true);
                host.history.issuances.clear();
                host.history.harm = None;
                host.history.was_forced_since_harm = true;
            }
            Event::Revoke => vault.revoked.push(host.process.listeners[0].leaf.facts.id),
            Event::ReplaceFiles => {
                host.seen.needs_adoption = true;
                host.add_set(CertificateSet::clone(&host.current));
            }
            Event::ChangeLifetime if vault.lifetime < self.lifetime => {
                vault.lifetime = self.lifetime
            }
            Event::ChangeLifetime => vault.lifetime = (self.lifetime / 6).max(100_000),
            Event::ChangeFurtherCas => {
                if host.further_cas.pop().is_none() {
                    host.further_cas.push(vault.new_ca(true));
                }
            }
            Event::Seal => vault.is_sealed ^= true,
            Event::CutListing if vault.listing != Listing::Whole => vault.listing = Listing::Whole,
            Event::CutListing if rng.u8(..3) == 0 => vault.listing = Listing::Denied,
            Event::CutListing => vault.listing = Listing::Partial,
            Event::LoseReplies => vault.loses_replies ^= true,
            Event::DenyStopgaps => vault.allows_stopgaps ^= true,
            Event::HarmfulRole => vault.has_harmful_role ^= true,
            Event::ClientFlag => vault.has_client_flag ^= true,
            Event::DeadSecret => host.is_secret_dead ^= true,
            Event::FailingCommand => host.process.has_failing_command ^= true,
            // With no `--verify`, nothing could show that it has ignored a signal.
            Event::DeafListener => {
                host.process.listeners[listener].ignores_signals ^= !host.spec.listeners.is_empty()
            }
            Event::ClosedListener => host.process.listeners[listener].is_closed ^= listener > 0,
            Event::ProcessDown if host.process.is_up => host.process.is_up = false,
            Event::ProcessDown => host.start_process(),
            Event::DownAfterReload => host.process.is_doomed = true,
            Event::FullDisk => {
                host.is_disk_full ^= true;
                host.history.has_lost_data = true;
            }
            Event::CutFurtherCas => host.are_further_cas_cut ^= true,
            Event::CutLeaf | Event::CutCaFile => {
                let mut set = CertificateSet::clone(&host.current);
                set.facts.id = vault.new_id();
                if matches!(event, Event::CutLeaf) {
                    (set.leaf, set.facts.leaf) = (None, None);
                } else {
                    set.facts.ca_file = FileState::Unusable;
                }
                damage(host, set, rng.bool());
            }
            Event::ClockJump => {
                let ahead = self.lifetime / 2;
                let skews = [0, -20_000, -45_000, ahead, ahead, -7_200_000, 7_200_000];
                set_clock(host, skews[rng.usize(..skews.len())], *now);
            }
        }
    }

    fn end_faults(&mut self) {
        if self.is_traced {
            println!("{} -- the faults end", self.now.0);
        }
        self.crash_odds = None;
        let vault = &mut self.vault;
        (vault.is_sealed, vault.loses_replies, vault.has_harmful_role) = (false, false, false);
        (vault.listing, vault.allows_stopgaps, vault.has_client_flag) =
            (Listing::Whole, true, true);
        if end_of(&vault.issuers[vault.default].own) < NEVER {
            vault.add_issuer(false);
            vault.default = vault.issuers.len() - 1;
        }
        for issuer in &mut vault.issuers {
            issuer.has_root = vault.layout != Layout::OfflineRoot;
        }
        for host in &mut self.hosts {
            if !self.is_calm && host.skew != 0 {
                set_clock(host, 0, self.now);
            }
            (host.is_disk_full, host.are_further_cas_cut, host.is_secret_dead) =
                (false, false, false);
            (host.process.has_failing_command, host.process.is_doomed) = (false, false);
            for listener in &mut host.process.listeners {
                (listener.is_closed, listener.ignores_signals) = (false, false);
            }
        }
        self.wake_hosts();
    }

    /// The operator starts what is down, and restarts Vault when it has other CAs than its file.
    fn converge(&mut self) -> Result<(), Rule> {
        let mut is_at_rest = false;
        for _ in 0..CONVERGENCE_ROUNDS {
            for host in &mut self.hosts {
                let is_stale = host.process.client_cas != host.current.facts.roots;
                if !host.process.is_up || (is_stale && !host.process.reloads_client_cas) {
                    host.start_process();
                }
            }
            // If Vault's files are damaged, the operator gives it a leaf by hand.
            self.hosts[0].process.is_up = true;
            self.run_until(Time(self.now.0 + self.lifetime * 11 / 100))?;
            is_at_rest = (0..self.hosts.len()).all(|it| self.is_cut_off(it) || self.is_at_rest(it));
            if is_at_rest {
                break;
            }
        }
        self.checks.require(Rule::ComesToRest, is_at_rest)?;
        for index in 0..self.hosts.len() {
            let host = &self.hosts[index];
            if self.is_cut_off(index) || host.history.polled_cas.is_none() {
                continue;
            }
            let roots = &host.current.facts.roots;
            for ca in &host.further_cas {
                self.checks.require(Rule::HoldsTheFurtherCas, roots.contains(ca))?;
            }
            let is_wide = self.vault.layout == Layout::Wide && !host.history.has_lost_data;
            for issuer in self.vault.issuers.iter().skip(1).filter(|it| is_wide && it.is_listed) {
                self.checks.require(Rule::GetsALateRoot, roots.contains(&issuer.root))?;
            }
        }
        Ok(())
    }

    /// Only an operator can help it, or the peer that it names.
    fn is_cut_off(&self, index: usize) -> bool {
        let is_locked_out = |index| self.handshake_with_vault(index) != Acceptance::Accepts;
        !self.is_calm && (is_locked_out(index) || self.hosts[index].peer.is_some_and(is_locked_out))
    }

    fn is_at_rest(&self, index: usize) -> bool {
        let host = &self.hosts[index];
        let leaf = &host.process.listeners[0].leaf;
        host.history.at_rest_since.is_some_and(|since| since.0 + 2_000 < self.now.0)
            && host.process.serves_everywhere(&host.current)
            && leaf.issuer == self.vault.default
            && leaf.is_valid_at(self.now)
            && !self.vault.is_revoked(leaf, self.now)
    }

    /// A running `renew` looks at its files each second.
    fn wake_hosts(&mut self) {
        for host in &mut self.hosts {
            if !host.spec.is_once && host.wake.0 > self.now.0 + 2_000 {
                host.wake = Time(self.now.0 + 2_000);
            }
        }
    }
}

fn set_clock(host: &mut Host, skew: i64, now: Time) {
    host.skew = skew;
    host.history.issuances.clear();
    host.history.harm = None;
    host.history.last_signal_attempt = now;
    host.history.last_issue_attempt = now;
}

/// Through the links, which damages the set itself, or by a new file.
fn damage(host: &mut Host, set: CertificateSet, is_in_place: bool) {
    host.history.has_lost_data = true;
    host.history.lacks_usage = false;
    if !is_in_place {
        host.seen.needs_adoption = true;
        return host.add_set(set);
    }
    let set = Rc::new(set);
    for link in [&mut host.confirmed, &mut host.previous].into_iter().flatten() {
        if Rc::ptr_eq(link, &host.current) {
            *link = set.clone();
        }
    }
    host.current = set;
    host.history.was_told = false;
    host.read_directory();
}

const EVENTS: [Event; 35] = [
    Event::AddIssuer,
    Event::AddDefaultIssuer,
    Event::ChangeDefault,
    Event::RestartVault,
    Event::Hangup,
    Event::Force,
    Event::Revoke,
    Event::ReplaceFiles,
    Event::ChangeLifetime,
    Event::ChangeFurtherCas,
    Event::Revoke,
    Event::AddIssuerWithoutRoot,
    Event::DeleteIssuer,
    Event::ReplaceIssuer,
    Event::ReplaceIssuer,
    Event::Seal,
    Event::CutListing,
    Event::LoseReplies,
    Event::DenyStopgaps,
    Event::HarmfulRole,
    Event::HarmfulRole,
    Event::ClientFlag,
    Event::ClientFlag,
    Event::DeadSecret,
    Event::FailingCommand,
    Event::DeafListener,
    Event::ClosedListener,
    Event::ProcessDown,
    Event::DownAfterReload,
    Event::DownAfterReload,
    Event::FullDisk,
    Event::CutFurtherCas,
    Event::CutLeaf,
    Event::CutCaFile,
    Event::ClockJump,
];
const CALM_EVENTS: usize = 10;
/// Of a ninth of a lifetime each. A leaf that does harm unseen is replaced only when it is due.
const CONVERGENCE_ROUNDS: usize = 40;

//! One seed's story: the operator's steps and the faults in any order, and then peace.

use std::rc::Rc;

use crate::cli::renew::plan::facts::FileState;
use crate::cli::renew::plan::simulation::host::{CertificateSet, Host};
use crate::cli::renew::plan::simulation::world::{Violation, World};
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
    /// From here on, events may keep Vault from issuing a leaf that is accepted.
    DeleteIssuer,
    ReplaceIssuer,
    Seal,
    HideIssuers,
    DenyStopgaps,
    HarmfulRole,
    ClientFlag,
    FailingCommand,
    DeafProcess,
    ProcessDown,
    FullDisk,
    CutExtraCa,
    CutLeaf,
    CutCaFile,
    ClockJump,
}

impl World {
    pub(super) fn play(&mut self) -> Result<(), Violation> {
        for _ in 0..self.rng.u8(2..9) {
            // Half of them come in the middle of what the last one has set off.
            let longest = if self.rng.bool() { 1_500 } else { 25_000 };
            let at = Time(self.now.0 + self.rng.i64(0..longest));
            self.run_until(at)?;
            let event =
                EVENTS[self.rng.usize(..if self.is_calm { CALM_EVENTS } else { EVENTS.len() })];
            let index = self.rng.usize(..self.hosts.len());
            if self.is_traced {
                println!("{} -- {event:?} on host {index}", self.now.0);
            }
            self.happen(event, index);
        }
        let at = Time(self.now.0 + self.rng.i64(0..50_000));
        self.run_until(at)?;
        self.end_faults();
        self.converge()
    }

    fn happen(&mut self, event: Event, index: usize) {
        let now = self.now;
        let rng = &mut self.rng;
        let vault = &mut self.vault;
        let host = &mut self.hosts[index];
        let issuer = rng.usize(..vault.issuers.len());
        match event {
            Event::AddIssuer => vault.add_issuer(rng.bool()),
            Event::AddDefaultIssuer | Event::ReplaceIssuer => {
                vault.issuers[vault.default].is_listed = matches!(event, Event::AddDefaultIssuer);
                vault.add_issuer(rng.bool());
                vault.default = vault.issuers.len() - 1;
            }
            Event::ChangeDefault if vault.issuers[issuer].is_listed => vault.default = issuer,
            Event::DeleteIssuer if issuer != vault.default => {
                vault.issuers[issuer].is_listed = false
            }
            Event::ChangeDefault | Event::DeleteIssuer => {}
            Event::RestartVault => self.hosts[0].load_files(true),
            Event::Hangup => host.is_hangup_pending = true,
            Event::Force => {
                host.restart_renew();
                host.memory.force(host.seen.current.leaf.as_ref());
                host.history.issuances.clear();
            }
            Event::Revoke => vault.revoked.extend(host.current.leaf.as_ref().map(|it| it.facts.id)),
            Event::ReplaceFiles => {
                host.seen.needs_adoption = true;
                host.add_set(CertificateSet::clone(&host.current));
            }
            Event::Seal => vault.is_sealed ^= true,
            Event::HideIssuers => vault.hides_issuers ^= true,
            Event::DenyStopgaps => vault.allows_stopgaps ^= true,
            Event::HarmfulRole => vault.has_harmful_role ^= true,
            Event::ClientFlag => vault.has_client_flag ^= true,
            Event::FailingCommand => host.process.has_failing_command ^= true,
            // With no listener, nothing could show that it has ignored a signal.
            Event::DeafProcess => host.process.ignores_signals ^= !host.spec.listeners.is_empty(),
            Event::ProcessDown if host.process.is_up => host.process.is_up = false,
            Event::ProcessDown => host.load_files(true),
            Event::FullDisk => host.is_disk_full ^= true,
            Event::CutExtraCa => host.is_extra_ca_cut ^= true,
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
                host.skew = [0, -20_000, 20_000, -7_200_000, 7_200_000][rng.usize(..5)];
                host.history.issuances.clear();
                host.history.harm = None;
                host.history.last_signal_attempt = now;
                host.history.last_issue_attempt = now;
            }
        }
        self.wake_hosts();
    }

    fn end_faults(&mut self) {
        if self.is_traced {
            println!("{} -- the faults end", self.now.0);
        }
        self.crash_odds = None;
        let vault = &mut self.vault;
        (vault.is_sealed, vault.hides_issuers, vault.has_harmful_role) = (false, false, false);
        (vault.allows_stopgaps, vault.has_client_flag) = (true, true);
        for host in &mut self.hosts {
            if host.skew != 0 {
                host.skew = 0;
                host.history.issuances.clear();
                host.history.harm = None;
                host.history.last_signal_attempt = self.now;
                host.history.last_issue_attempt = self.now;
            }
            (host.is_disk_full, host.is_extra_ca_cut) = (false, false);
            (host.process.has_failing_command, host.process.ignores_signals) = (false, false);
        }
        self.wake_hosts();
    }

    /// The operator starts what is down, and restarts Vault when it has other CAs than its file.
    fn converge(&mut self) -> Result<(), Violation> {
        for _ in 0..CONVERGENCE_ROUNDS {
            for host in &mut self.hosts {
                let is_stale = host.process.client_cas != host.current.facts.roots;
                if !host.process.is_up || (is_stale && !host.process.reloads_client_cas) {
                    host.load_files(true);
                }
            }
            // If Vault's files are damaged, the operator gives it a leaf by hand.
            self.hosts[0].process.is_up = true;
            self.run_until(Time(self.now.0 + 11_000))?;
            if (0..self.hosts.len()).all(|index| self.has_converged(index)) {
                return Ok(());
            }
        }
        Err(Violation(10, "a host that reaches Vault has not come to rest"))
    }

    fn has_converged(&self, index: usize) -> bool {
        let host = &self.hosts[index];
        if index > 0 && !self.is_calm && !self.reaches_vault(index) {
            return true;
        }
        let leaf = &host.process.leaf;
        host.history.at_rest_since.is_some_and(|since| since.0 + 2_000 < self.now.0)
            && host.serves_current()
            && leaf.issuer == self.vault.default
            && leaf.facts.is_valid(self.now)
            && !self.vault.revoked.contains(&leaf.facts.id)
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

/// Through the links, which damages the set itself, or by a new file.
fn damage(host: &mut Host, set: CertificateSet, is_in_place: bool) {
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
    host.files_changed();
}

const EVENTS: [Event; 25] = [
    Event::AddIssuer,
    Event::AddDefaultIssuer,
    Event::ChangeDefault,
    Event::RestartVault,
    Event::Hangup,
    Event::Force,
    Event::Revoke,
    Event::ReplaceFiles,
    Event::DeleteIssuer,
    Event::ReplaceIssuer,
    Event::ReplaceIssuer,
    Event::Seal,
    Event::HideIssuers,
    Event::DenyStopgaps,
    Event::HarmfulRole,
    Event::HarmfulRole,
    Event::ClientFlag,
    Event::FailingCommand,
    Event::DeafProcess,
    Event::ProcessDown,
    Event::FullDisk,
    Event::CutExtraCa,
    Event::CutLeaf,
    Event::CutCaFile,
    Event::ClockJump,
];
const CALM_EVENTS: usize = 8;
/// Of 11 s each. A leaf that does harm unseen is replaced only when it is due.
const CONVERGENCE_ROUNDS: usize = 30;

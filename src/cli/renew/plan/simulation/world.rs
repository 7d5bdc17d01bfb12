//! Makes a fleet from a seed, and has each host's loop take its steps in the order of time.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::bugs::Bug;
use super::host::{Host, Login};
use super::process::{CertificateSet, Listener, Process};
use super::rules::{Checks, Rule};
use super::vault::{Layout, Vault};
use crate::cli::renew::plan::facts::{Acceptance, FileState, SetFacts, Spec};
use crate::cli::renew::plan::time::{Time, Turn};
use crate::hashicorp::vault::anchors::Ca;

/// What Vault and the processes are asked, by the second.
#[derive(Default)]
pub(super) struct Load {
    pub(super) requests: BTreeMap<i64, u64>,
    pub(super) reloads: BTreeMap<i64, u64>,
}

pub(super) struct World {
    pub(super) rng: Rng,
    pub(super) now: Time,
    /// The role's first lifetime, which is its longest, in milliseconds. The story scales with it.
    pub(super) lifetime: i64,
    pub(super) vault: Vault,
    /// The first is Vault's own, and reaches it by a Unix socket. The others call it with the files
    /// that they renew.
    pub(super) hosts: Vec<Host>,
    /// A root in each CA file that neither Vault nor `--ca` has given.
    pub(super) foreign_root: Option<Ca>,
    /// One action in this many is followed by a crash, and as many are preceded by one.
    pub(super) crash_odds: Option<u32>,
    /// Nothing happens that could keep Vault from issuing a leaf that is accepted.
    pub(super) is_calm: bool,
    pub(super) bug: Option<Bug>,
    pub(super) is_traced: bool,
    pub(super) steps: u32,
    pub(super) checks: Checks,
    /// Set if the load on Vault is measured, in place of the rules.
    pub(super) load: Option<Load>,
}

impl World {
    pub(super) fn new(seed: u64, bug: Option<Bug>, is_traced: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let now = Time(1_000_000_000 + rng.i64(0..100_000));
        let is_calm = rng.u8(..3) == 0;
        let lifetime = [100_000, 100_000, 300_000, 900_000][rng.usize(..4)];
        let layouts = [Layout::Roots, Layout::Wide, Layout::Narrow, Layout::OfflineRoot];
        let end = Time(now.0 + rng.i64(lifetime / 2..lifetime * 3 / 2));
        let end = (!is_calm && rng.u8(..4) == 0).then_some((end, rng.bool()));
        let mut vault = Vault::new(layouts[rng.usize(..4)], lifetime, end);
        vault.lease = (rng.u8(..6) == 0).then_some(lifetime * 3 / 4);
        let mut world = Self {
            foreign_root: rng.bool().then(|| vault.new_ca(true)),
            crash_odds: rng.bool().then_some(30),
            rng,
            now,
            lifetime,
            vault,
            hosts: Vec::new(),
            is_calm,
            bug,
            is_traced,
            steps: 0,
            checks: Checks::new(),
            load: None,
        };
        let count = if world.rng.u8(..4) == 0 { 3 } else { 2 };
        for index in 0..count {
            let host = world.new_host(index, count);
            // Each crash loses the leaf that waits for a slow clock, and issuances are bounded.
            world.crash_odds.take_if(|_| is_calm && host.skew < -30_000);
            world.hosts.push(host);
        }
        world
    }

    /// Lets the hosts run until `end`.
    pub(super) fn run_until(&mut self, end: Time) -> Result<(), Rule> {
        loop {
            let mut next = 0;
            for index in 1..self.hosts.len() {
                if self.hosts[index].wake.0 < self.hosts[next].wake.0 {
                    next = index;
                }
            }
            if self.hosts[next].wake.0 >= end.0 {
                self.now = end;
                return Ok(());
            }
            self.now.0 = self.now.0.max(self.hosts[next].wake.0);
            self.step(next)?;
        }
    }

    /// What a call of that host's to Vault's listener comes to.
    pub(super) fn handshake_with_vault(&self, index: usize) -> Acceptance {
        let server = &self.hosts[0].process;
        let host = &self.hosts[index];
        match host.client.leaf.as_ref().filter(|_| host.client.is_whole()) {
            _ if index == 0 && server.is_up => Acceptance::Accepts,
            Some(leaf) => {
                server.call(&host.client.facts.roots, host.clock(self.now), leaf, self.now)
            }
            None => Acceptance::Unknown,
        }
    }

    pub(super) fn new_host(&mut self, index: usize, count: usize) -> Host {
        let Self { rng, vault, now, lifetime, .. } = self;
        let issued = Time(now.0 - rng.i64(10_000..*lifetime * 6 / 10));
        let skew = [0, 0, 0, 0, 2_000, -2_000, -33_000][rng.usize(..7)];
        let mut leaf = vault.sign(0, issued, rng.f64());
        leaf.date_by_a_clock(skew);
        let leaf = Rc::new(leaf);
        let roots: Vec<_> = [vault.first_ca()].into_iter().chain(self.foreign_root).collect();
        let facts = SetFacts {
            id: vault.new_id(),
            leaf: Some(leaf.facts.clone()),
            roots: roots.clone(),
            ca_file: FileState::Good,
            own_roots: Vec::new(),
            stand_ins: Vec::new(),
            roots_changed_at: None,
        };
        let verified = rng.usize(usize::from(index == 0)..3);
        let peer = (rng.u8(..3) == 0).then_some((index + 1) % count);
        let spec = Spec {
            writes: true,
            delivers: true,
            signals: true,
            is_once: index > 0 && rng.u8(..5) == 0,
            listeners: (0..verified).map(|_| vault.new_id()).collect(),
            has_named_peers: peer.is_some(),
            verify_timeout: Duration::from_millis(600),
            turn: (rng.u8(..3) == 0).then_some(Turn { index: index as u32, count: 3 }),
            renew_at: (rng.u8(..20) == 0).then_some(0.1),
            trust: None,
            spread: rng.f64(),
        };
        let listener = Listener { leaf: leaf.clone(), is_closed: false, ignores_signals: false };
        let process = Process {
            is_up: true,
            listeners: vec![listener; verified.max(1)],
            client_cas: roots,
            reloads_client_cas: index > 0,
            lists_client_cas: index == 0 || rng.bool(),
            dies_of_harm: index > 0 && rng.bool(),
            is_doomed: false,
            has_failing_command: false,
        };
        Host {
            peer,
            login: [Login::Free, Login::Free, Login::Costly, Login::Limited][rng.usize(..4)],
            skew,
            ..Host::new(spec, CertificateSet { facts, leaf: Some(leaf) }, process, *now)
        }
    }
}

//! Ten thousand hosts with leaves of 72 hours, and what they ask of Vault.
//!
//! `cargo test --lib ten_thousand -- --nocapture` prints the figures of docs/performance.md.

use std::collections::BTreeMap;

use super::host::Login;
use super::vault::{Layout, Vault};
use super::world::{Load, World};
use crate::cli::renew::plan::action::Action;
use crate::cli::renew::plan::time::Time;

impl World {
    /// The requests that the command makes for `action`. The upkeep of its token is left out.
    pub(super) fn count_load(&mut self, action: &Action) {
        let Some(load) = &mut self.load else { return };
        let second = self.now.0 / 1000;
        let issuers = self.vault.list().len() as u64;
        let known = self.hosts[0].seen.poll.as_ref().map(|poll| poll.issuers.len() as u64);
        let requests = match action {
            Action::Poll(_) | Action::Glance { .. } if self.vault.is_sealed => 1,
            // The list, the leaf and the role, and the chains unless they are known.
            Action::Glance { .. } if known == Some(issuers) => 3,
            Action::Poll(_) | Action::Glance { .. } => 3 + issuers,
            Action::Issue { .. } => 1,
            _ => 0,
        };
        *load.requests.entry(second).or_default() += requests;
        *load.reloads.entry(second).or_default() += u64::from(*action == Action::Signal);
    }
}

#[test]
fn ten_thousand_hosts_stay_within_their_shares_through_an_outage_and_a_change_of_issuer() {
    let mut load = Load::default();
    for seed in 0..HOSTS {
        load = run_host(seed, load);
    }
    let mut rows = Vec::new();
    for (hour, phase) in [
        (1, "Nothing is due"),
        (2, "Vault is sealed"),
        (3, "Vault is back"),
        (4, "The issuer changes"),
    ] {
        let seconds = (START.0 + hour * HOUR) / 1000..(START.0 + (hour + 1) * HOUR) / 1000;
        let sum =
            |counts: &BTreeMap<_, u64>| counts.range(seconds.clone()).map(|it| it.1).sum::<u64>();
        let peak = |counts: &BTreeMap<_, u64>| {
            *counts.range(seconds.clone()).map(|it| it.1).max().unwrap()
        };
        let each = sum(&load.requests) as f64 / HOSTS as f64;
        let (requests, reloads) = (peak(&load.requests), peak(&load.reloads));
        println!(
            "{phase}: {each:.1} requests a host, and at the peak {requests} requests and {reloads} reloads a second"
        );
        rows.push((each, reloads));
    }
    assert!(rows[0].0 <= 17.0, "a token's upkeep takes three more");
    assert!(rows[1].0 <= 120.0);
    assert!(rows[3].1 < 50);
}

/// The hosts share nothing but Vault, so each can run by itself.
fn run_host(seed: u64, load: Load) -> Load {
    let mut world = World::new(seed, None, false);
    world.now = Time(START.0 - world.rng.i64(0..HOUR / 2));
    world.lifetime = 72 * HOUR;
    world.vault = Vault::new(Layout::Wide, world.lifetime, None);
    (world.crash_odds, world.foreign_root, world.load) = (None, None, Some(load));
    let mut host = world.new_host(0, 1);
    (host.peer, host.login, host.skew) = (None, Login::Free, 0);
    host.spec.listeners.clear();
    (host.spec.turn, host.spec.renew_at, host.spec.has_named_peers) = (None, None, false);
    world.hosts = vec![host];
    let run_until = |world: &mut World, hour| world.run_until(Time(START.0 + hour * HOUR)).unwrap();
    run_until(&mut world, 2);
    world.vault.is_sealed = true;
    run_until(&mut world, 3);
    world.vault.is_sealed = false;
    run_until(&mut world, 4);
    world.vault.add_issuer(false);
    world.vault.default = 1;
    run_until(&mut world, 5);
    assert_eq!(world.hosts[0].process.listeners[0].leaf.issuer, 1, "seed {seed} has not moved");
    world.load.unwrap()
}

const HOSTS: u64 = 10_000;
const HOUR: i64 = 3_600_000;
const START: Time = Time(1_000_000_000);

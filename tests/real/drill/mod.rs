//! A cluster's whole life, by the commands of docs/running-a-cluster.md and docs/rotating-a-ca.md.
//!
//! `FRESHTLS_DRILL_LIFETIME` gives the leaves another lifetime, in seconds. With a longer one,
//! `renew` runs with exactly the pages' settings. A shell script stands in for `systemctl`.

mod cluster;
mod first_boot;
mod host;
mod load;
mod pages;
mod recovery;
mod rotations;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cluster::Cluster;
use freshtls::ErrorKind;
use load::Load;

use crate::support::in_namespace;

const SHORT_LIFETIME: Duration = Duration::from_secs(40);

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_whole_life() {
    if !in_namespace("drill::a_whole_life").await {
        return;
    }
    let lifetime = match std::env::var("FRESHTLS_DRILL_LIFETIME") {
        Ok(seconds) => Duration::from_secs(seconds.parse().unwrap()),
        Err(_) => SHORT_LIFETIME,
    };
    let cluster = Cluster::new(lifetime).await;
    let everyone = cluster.hosts().map(|host| host.name);
    let mut report = Report::new();

    cluster.first_boot().await;
    let load = Load::start(&cluster).await;
    load.wait_until_answered(&everyone).await;
    report.end_phase("First boot", &cluster, &load);

    cluster.rotate_the_intermediate().await;
    load.wait_until_answered(&everyone).await;
    assert_no_refusal(&report.end_phase("Rotating the intermediate", &cluster, &load));

    cluster.add_a_root().await;
    cluster.switch_too_early().await;
    load.wait_until_answered(&everyone).await;
    assert_no_refusal(&report.end_phase("A new root, made the default too early", &cluster, &load));

    cluster.finish_the_root().await;
    load.wait_until_answered(&everyone).await;
    assert_no_refusal(&report.end_phase("The rest of that rotation", &cluster, &load));

    cluster.replace_a_stolen_key().await;
    load.wait_until_answered(&everyone).await;
    assert_no_refusal(&report.end_phase("A stolen key", &cluster, &load));

    cluster.let_everything_expire().await;
    report.end_phase("Vault sealed until all has expired", &cluster, &load);

    cluster.recover().await;
    load.wait_until_answered(&["vault", "nomad-1", "nomad-2", "nomad-3"]).await;
    report.end_phase("Recovery, from the unseal", &cluster, &load);

    cluster.recover_without_the_layout().await;
    load.wait_until_answered(&everyone).await;
    report.end_phase("Recovery of Consul, without the layout", &cluster, &load);

    cluster.let_the_intermediate_expire().await;
    report.end_phase("The intermediate expires", &cluster, &load);
    cluster.replace_the_intermediate().await;
    load.wait_until_answered(&everyone).await;
    report.end_phase("Recovery, from a new intermediate", &cluster, &load);

    cluster.let_the_root_expire().await;
    report.end_phase("The root expires", &cluster, &load);
    cluster.replace_the_root().await;
    load.wait_until_answered(&everyone).await;
    report.end_phase("Recovery, from a new root", &cluster, &load);

    cluster.pages.assert_all_used();
    println!("\n{}", report.table);
}

struct Report {
    table: String,
    phase_began: Instant,
    elections: usize,
}

impl Report {
    fn new() -> Self {
        let table =
            "| Phase | Time | Nomad | Consul | Vault | Elections |\n|---|---|---|---|---|---|\n";
        Self { table: table.into(), phase_began: Instant::now(), elections: 0 }
    }

    /// Adds a row, and returns why the calls of the phase failed.
    fn end_phase(&mut self, name: &str, cluster: &Cluster, load: &Load) -> Vec<ErrorKind> {
        let (tallies, elections) = (load.count(), cluster.elections());
        let mut row = format!("| {name} | {} s |", self.phase_began.elapsed().as_secs());
        let (mut failures, mut causes) = (Vec::new(), BTreeMap::new());
        for server in ["nomad", "consul", "vault"] {
            let tally = &tallies[server];
            row += &format!(" {} of {} |", tally.failures.len(), tally.calls);
            for kind in &tally.failures {
                failures.push(*kind);
                *causes.entry(format!("{server}: {}", kind.name())).or_insert(0) += 1;
            }
        }
        row += &format!(" {} |\n", elections - self.elections);
        println!("\n{row}failed calls: {causes:?}\n");
        self.table += &row;
        (self.phase_began, self.elections) = (Instant::now(), elections);
        failures
    }
}

/// A reload or a restart may cost a call, depending on the machine's load. A certificate never may.
#[track_caller]
fn assert_no_refusal(failures: &[ErrorKind]) {
    for kind in [ErrorKind::CertificateRefused, ErrorKind::ServerUntrusted, ErrorKind::Load] {
        assert!(!failures.contains(&kind), "a call has failed with {}", kind.name());
    }
}

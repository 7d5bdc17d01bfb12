//! Every client and the proxy under load, while files, tokens and servers change at random.
//!
//! `TORTURE_SEED`, `TORTURE_CALLS` and `TORTURE_ROTATIONS` set the run of the clients, and
//! `TORTURE_ROUNDS` and `TORTURE_LINES` that of the routes. The seed fixes each task's choices,
//! though not how the tasks interleave.

// It reads what a process holds from `/proc`.
#![cfg(all(feature = "cli", target_os = "linux"))]
#![allow(clippy::unwrap_used)]

mod cluster;
#[path = "../common/descriptors.rs"]
mod descriptors;
mod faults;
mod load;
mod local_client;
#[path = "../common/namespace.rs"]
mod namespace;
mod network;
mod oracle;
mod routes;
mod run;
mod usage;
mod world;

use oracle::Violation;
use run::{Bug, Plan};

#[test]
fn nothing_is_stale_lost_or_doubled_and_nothing_grows() {
    let report = run::run(Plan::from_env());
    println!("{report}");
    assert_eq!(report.tally.violations(), []);
    report.after.assert_flat(&report.before);
    assert!(report.excused_calls() < 0.2 && report.excused_rotations() < 0.3, "too many faults");
}

fn assert_caught(bug: Bug) {
    let report = run::run(Plan::planted(bug));
    let mut violations = report.tally.violations();
    // Some of the calls that it cuts are made during a fault.
    violations.retain(|kind| (bug, *kind) != (Bug::CutsAtRotation, Violation::Spread));
    assert_eq!(violations, [bug.shows_as()], "{report}");
}

#[test]
fn the_oracle_catches_a_client_that_loads_once() {
    assert_caught(Bug::LoadsOnce);
}

#[test]
fn the_oracle_catches_a_rotation_that_cuts_calls() {
    assert_caught(Bug::CutsAtRotation);
}

#[test]
fn the_oracle_catches_a_client_that_repeats_writes() {
    assert_caught(Bug::RepeatsWrites);
}

#[test]
fn the_oracle_catches_a_fault_that_spreads() {
    assert_caught(Bug::NeverFailsOver);
}

#[test]
fn the_oracle_catches_a_rotation_that_arrives_late() {
    assert_caught(Bug::MissesFileEvents);
}

#[test]
fn the_oracle_catches_an_old_certificate_at_a_server_with_no_refusal_on_record() {
    assert_caught(Bug::FallsBackUnrecorded);
}

#[test]
fn no_change_and_no_neighbour_harms_a_well_behaved_client() {
    let report = routes::run::run(routes::run::Plan::from_env());
    println!("{report}");
    assert_eq!(report.tally.violations(), []);
    assert!(report.after.holds_no_more_than(&report.before), "something was left behind");
    assert!(report.share_sent_again() < 0.05, "too many calls were sent again");
}

fn assert_caught_on_routes(bug: routes::run::Bug) {
    let report = routes::run::run(routes::run::Plan::planted(bug));
    let mut violations = report.tally.violations();
    // It cuts the large request too.
    let cuts_all = bug == routes::run::Bug::LargeHeadCutsAll;
    violations.retain(|kind| !(cuts_all && *kind == Violation::Misjudged));
    assert_eq!(violations, [bug.shows_as()], "{report}");
}

#[test]
fn the_oracle_catches_an_inbound_call_that_is_lost_at_a_rotation() {
    assert_caught_on_routes(routes::run::Bug::IgnoresConnectionClose);
}

#[test]
fn the_oracle_catches_a_large_head_that_cuts_other_calls() {
    assert_caught_on_routes(routes::run::Bug::LargeHeadCutsAll);
}

#[test]
fn the_oracle_catches_abandoned_calls_that_block_others() {
    assert_caught_on_routes(routes::run::Bug::SharesHandlers);
}

#[test]
fn the_oracle_catches_a_revoked_client_that_stays() {
    assert_caught_on_routes(routes::run::Bug::MissesRevocation);
}

#[test]
fn the_oracle_catches_a_revoked_server_that_is_still_called() {
    assert_caught_on_routes(routes::run::Bug::MissesServersRevocation);
}

#[test]
fn the_oracle_catches_an_expired_server_that_is_still_called() {
    assert_caught_on_routes(routes::run::Bug::MissesExpiry);
}

#[test]
fn the_oracle_catches_a_large_head_with_the_wrong_status() {
    assert_caught_on_routes(routes::run::Bug::HidesHeadLimit);
}

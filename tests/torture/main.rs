//! Every client and the proxy under load, while files, tokens and servers change at random.
//!
//! `TORTURE_SEED`, `TORTURE_CALLS` and `TORTURE_ROTATIONS` set the run. The seed fixes each
//! task's choices, though not how the tasks interleave.

#![cfg(feature = "cli")]
#![allow(clippy::unwrap_used)]

mod cluster;
#[path = "../common/descriptors.rs"]
mod descriptors;
mod faults;
mod load;
mod local_client;
mod oracle;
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

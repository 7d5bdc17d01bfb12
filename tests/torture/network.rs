//! The run of the clients in a namespace, where packets are dropped and names move.

use std::time::Duration;

use tokio::sync::OnceCell;

use crate::namespace::{Firewall, Hosts, in_namespace};
use crate::oracle::Violation;
use crate::run::{Bug, Plan, run};

pub(crate) struct Network {
    pub(crate) firewall: Firewall,
    pub(crate) hosts: Hosts,
}

/// Set only in the namespace.
pub(crate) static NETWORK: OnceCell<Network> = OnceCell::const_new();

/// A server is given up after 5 s with this, and a dial after 2 s.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(2);
/// How long calls may wait while one of their servers is well. The report has the real figure.
pub(crate) const WAIT_BOUND: Duration = Duration::from_secs(15);

#[tokio::main(flavor = "current_thread")]
async fn enter(test: &str) -> bool {
    let is_inside = in_namespace(test).await;
    if is_inside {
        let network =
            async || Network { firewall: Firewall::new().await, hosts: Hosts::new().await };
        NETWORK.get_or_init(network).await;
    }
    is_inside
}

#[test]
#[ignore = "needs a namespace and nftables: scripts/real-server-tests"]
fn no_call_waits_long_while_one_server_is_well() {
    if enter("network::no_call_waits_long_while_one_server_is_well") {
        let report = run(Plan::in_network(None));
        println!("{report}");
        assert_eq!(report.tally.violations(), []);
    }
}

#[test]
#[ignore = "needs a namespace and nftables: scripts/real-server-tests"]
fn the_oracle_catches_a_silence_that_goes_unnoticed() {
    if enter("network::the_oracle_catches_a_silence_that_goes_unnoticed") {
        let report = run(Plan::in_network(Some(Bug::NeverProbes)));
        assert!(report.tally.violations().contains(&Violation::Blocked), "{report}");
    }
}

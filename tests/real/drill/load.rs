//! Steady calls to every server, and a count of how they end.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use freshtls::{Consul, Error, ErrorKind, Files, Keyloader, Nomad, Vault};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::cluster::Cluster;
use crate::support::{no_retries, until};

const CALL_GAP: Duration = Duration::from_millis(200);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// The calls to one host since the last count.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) calls: usize,
    pub(super) failures: Vec<ErrorKind>,
    good_in_a_row: usize,
}

pub(super) struct Load {
    tallies: Arc<Mutex<BTreeMap<&'static str, Tally>>>,
    _callers: JoinSet<()>,
}

impl Load {
    /// It calls with the files that `renew` keeps on the first Nomad server.
    pub(super) async fn start(cluster: &Cluster) -> Self {
        let file = |name| cluster.nomads[0].tls_file(name);
        let files = Files::new(file("cert.pem"), file("key.pem"), file("ca.pem"));
        let keys = Keyloader::builder(files).start().await.unwrap();
        let tallies: Arc<Mutex<BTreeMap<_, Tally>>> = Arc::default();
        let mut callers = JoinSet::new();
        for host in cluster.hosts() {
            let (name, keys, tallies) = (host.name, keys.clone(), tallies.clone());
            tallies.lock().unwrap().insert(name, Tally::default());
            callers.spawn(async move {
                let mut ticks = interval(CALL_GAP);
                ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
                loop {
                    ticks.tick().await;
                    // A call that hangs must not hold up the next, or an outage would count once.
                    let (keys, tallies) = (keys.clone(), tallies.clone());
                    tokio::spawn(async move {
                        let failure = match timeout(CALL_TIMEOUT, call(name, &keys)).await {
                            Ok(outcome) => outcome.err().map(|error| error.kind()),
                            Err(_) => Some(ErrorKind::TimedOut),
                        };
                        tallies.lock().unwrap().get_mut(name).unwrap().add(failure);
                    });
                }
            });
        }
        Self { tallies, _callers: callers }
    }

    /// Waits until each of these hosts has answered several calls in a row.
    pub(super) async fn wait_until_answered(&self, names: &[&str]) {
        for tally in self.tallies.lock().unwrap().values_mut() {
            tally.good_in_a_row = 0;
        }
        until("the calls succeed", async || {
            let tallies = self.tallies.lock().unwrap();
            names.iter().all(|name| tallies[name].good_in_a_row >= 3)
        })
        .await;
    }

    /// The calls to each kind of server that have ended since the last count.
    pub(super) fn count(&self) -> BTreeMap<&'static str, Tally> {
        let mut sums: BTreeMap<_, Tally> = BTreeMap::new();
        for (name, tally) in self.tallies.lock().unwrap().iter_mut() {
            let sum = sums.entry(name.split('-').next().unwrap()).or_default();
            sum.calls += std::mem::take(&mut tally.calls);
            sum.failures.append(&mut tally.failures);
        }
        sums
    }
}

impl Tally {
    fn add(&mut self, failure: Option<ErrorKind>) {
        self.calls += 1;
        self.failures.extend(failure);
        self.good_in_a_row = if failure.is_some() { 0 } else { self.good_in_a_row + 1 };
    }
}

/// Each call has a new client and no retry, since an open connection would hide a bad certificate.
async fn call(name: &str, keys: &Keyloader) -> Result<(), Error> {
    if name == "vault" {
        let vault = Vault::builder(keys, "https://vault.internal:8200").options(no_retries());
        vault.build()?.list("pki_int/issuers").await?;
    } else if name.starts_with("consul") {
        let consul = Consul::builder(keys, format!("https://{name}.internal:8501"));
        consul.options(no_retries()).build()?.catalog_nodes().await?;
    } else {
        let nomad = Nomad::builder(keys).address(format!("{name}.internal:4647"));
        nomad.options(no_retries()).build()?.jobs().await?;
    }
    Ok(())
}

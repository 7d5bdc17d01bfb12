//! A watch of a KV secret. Vault has no blocking queries, so it polls.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::kv::{Kv, Versioned};
use crate::error::call::Error;
use crate::hashicorp::watch::{Watch, WatchPace};
use crate::hashicorp::wire::undecodable;
use crate::util::time::after;

impl Kv {
    /// Yields what [`get`](Self::get) gives now, and then each change of it. `None` says that there
    /// is no such secret, or that it was deleted. A version that does not fit `T` is one error.
    ///
    /// The secret is read once in each `interval`, and ten times a second at most. So a version
    /// that is replaced sooner may be skipped.
    ///
    /// ```no_run
    /// # async fn run(vault: freshtls::Vault) {
    /// let mut login = vault.kv("secret").watch::<serde_json::Value>("db", std::time::Duration::from_secs(10));
    /// loop {
    ///     match login.recv().await {
    ///         Ok(Some(secret)) => println!("version {}", secret.version),
    ///         Ok(None) => println!("there is none"),
    ///         Err(error) => eprintln!("{error}"),
    ///     }
    /// }
    /// # }
    /// ```
    pub fn watch<T: DeserializeOwned + 'static>(
        &self,
        path: &str,
        interval: Duration,
    ) -> Watch<Option<Versioned<T>>> {
        let poller = KvPoller {
            kv: self.clone(),
            path: path.into(),
            interval,
            pace: WatchPace::new(self.vault.keyloader()),
            next_read: Instant::now(),
            last: None,
        };
        Watch::from_steps(poller, |mut poller| async move {
            let item = poller.next_change().await.and_then(|found| found.map(typed).transpose());
            (item, poller)
        })
    }
}

/// The data counts too: KV version 1 has no numbers, and a destroyed secret's begin again.
type Found = Option<(u64, Value)>;

struct KvPoller {
    kv: Kv,
    path: String,
    interval: Duration,
    pace: WatchPace,
    next_read: Instant,
    /// `None` before the first read.
    last: Option<Found>,
}

impl KvPoller {
    async fn next_change(&mut self) -> Result<Found, Error> {
        loop {
            sleep_until(self.next_read).await;
            self.pace.wait().await;
            let read = self.kv.get::<Value>(&self.path).await;
            let found = read.inspect_err(|_| self.pace.failed())?;
            self.pace.succeeded();
            self.next_read = after(self.interval);
            let found = found.map(|secret| (secret.version, secret.data));
            if self.last.as_ref() != Some(&found) {
                self.last = Some(found.clone());
                return Ok(found);
            }
        }
    }
}

fn typed<T: DeserializeOwned>((version, data): (u64, Value)) -> Result<Versioned<T>, Error> {
    let data = T::deserialize(data)
        .map_err(|error| undecodable(error).within(format!("version {version} of the secret")))?;
    Ok(Versioned { data, version })
}

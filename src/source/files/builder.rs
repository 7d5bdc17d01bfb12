use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::CryptoProvider;

use super::followed::IdentityFiles;
use super::paths::Files;
use crate::error::finding::{Fault, Finding, LoadError};
use crate::identity::keyloader::Keyloader;
use crate::identity::provider::default_provider;
use crate::identity::store::Store;
use crate::refresh::follow::{FollowOptions, Follower};
use crate::util::task::run_on_thread;

impl Keyloader {
    /// Begins a keyloader that follows `files`.
    pub fn builder(files: Files) -> KeyloaderBuilder {
        KeyloaderBuilder {
            files,
            name: "default".into(),
            following: FollowOptions::default(),
            provider: default_provider(),
        }
    }

    /// Follows the CAs and revocation lists of an identity whose certificate a server issues.
    #[cfg(feature = "vault-pki")]
    pub(crate) async fn also_following(
        self,
        files: Files,
        following: FollowOptions,
    ) -> Result<Self, LoadError> {
        let provider = self.current().provider().clone();
        let target = IdentityFiles::new(files, self.name().into(), provider);
        target.store.get_or_init(|| self.store().clone());
        Ok(self.with_source(Follower::start(Arc::new(target), following).await?))
    }
}

/// Sets up a [`Keyloader`]. By default it watches its files, also reads them once a second, and
/// leaves signals alone.
#[derive(Clone, Debug)]
#[must_use]
pub struct KeyloaderBuilder {
    files: Files,
    name: String,
    pub(crate) following: FollowOptions,
    provider: Arc<CryptoProvider>,
}

impl KeyloaderBuilder {
    /// The name in logs, errors and the metrics' `identity` label. Default: `default`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Also reloads on SIGHUP. One signal reloads every keyloader that asked for it.
    ///
    /// This is off by default because a handler is process-wide and cannot be taken back:
    /// SIGHUP no longer ends the process, even after the keyloader is dropped.
    pub fn reload_on_sighup(mut self) -> Self {
        self.following.sighup = true;
        self
    }

    /// Does not ask the system for file events, which leaves the poll, SIGHUP and
    /// [`Keyloader::reload`].
    pub fn without_file_events(mut self) -> Self {
        self.following.file_events = false;
        self
    }

    /// How often to read the files even without an event, for file systems that send none, such
    /// as NFS. Default: 1 s. At least 10 ms. While file events are on, files that are slow to read
    /// are polled up to five times less often.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.following.poll_interval = interval.max(Duration::from_millis(10));
        self
    }

    /// How long new content must stay the same before it is used, since a half-written set of
    /// files can look valid. Default: 40 ms, or 2 ms for files that arrive by rename. At most 1 min.
    pub fn settle_time(mut self, time: Duration) -> Self {
        self.following.settle_time = time.min(Duration::from_secs(60));
        self
    }

    /// Lets [`start`](Self::start) wait this long for files that do not exist or are not usable
    /// yet, as when their writer starts at the same time. Default: no waiting.
    pub fn wait_for_files(mut self, limit: Duration) -> Self {
        self.following.wait_for_files = limit;
        self
    }

    /// The cryptography for this identity's key and handshakes. Default: that of the feature
    /// `aws-lc-rs` or `ring`, preferring X25519MLKEM768 (which ring lacks), X25519, P-256 and P-384. The process-wide default is neither read nor set.
    pub fn crypto_provider(mut self, provider: Arc<CryptoProvider>) -> Self {
        self.provider = provider;
        self
    }

    /// Loads the identity, and follows its files in a task on the current Tokio runtime. That
    /// runtime must keep running. If it is dropped, the [status](Keyloader::status) shows a fault.
    ///
    /// Cancel safe.
    ///
    /// # Errors
    /// When the files are not usable. If they look as if they were being written just now, that
    /// is given two seconds to finish.
    pub async fn start(self) -> Result<Keyloader, LoadError> {
        let Self { files, name, following, provider } = self;
        let target = Arc::new(IdentityFiles::new(files, name, provider));
        let reloader = Follower::start(target.clone(), following).await?;
        let store = target.store.wait().clone();
        store.log_expiries();
        Ok(Keyloader::new(store).with_source(reloader))
    }

    /// As [`start`](Self::start), for a program that has no Tokio runtime, or none that runs all the
    /// time. It blocks until the identity is loaded. The files are then followed by a thread that
    /// ends with the last clone of the keyloader.
    ///
    /// # Errors
    /// As for [`start`](Self::start), and when no thread can be started.
    pub fn start_on_thread(self) -> Result<Keyloader, LoadError> {
        let subject = Store::subject(&self.name);
        let (sender, started) = std::sync::mpsc::channel();
        let follow = async move {
            let keys = self.start().await;
            let store = keys.as_ref().ok().map(|keys| keys.store().dropped());
            let _ = sender.send(keys);
            if let Some(dropped) = store {
                dropped.await;
            }
        };
        let outcome = run_on_thread(follow).and_then(|()| started.recv().map_err(io::Error::other));
        outcome.unwrap_or_else(|error| {
            let cause = format!("cannot start its thread: {error}");
            let fix = "raise the limits on threads and open files";
            Err(LoadError::new(subject, Finding::critical(Fault::Setting, cause, fix)))
        })
    }
}

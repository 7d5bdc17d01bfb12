//! Loads a route's identity, and keeps what an attempt has gained for the next.

use std::sync::{Arc, OnceLock};

use tokio::sync::{Mutex, OnceCell};

use crate::cli::logins::Logins;
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::error::kind::ErrorKind;
use crate::hashicorp::vault::client::Vault;
use crate::identity::keyloader::Keyloader;
use crate::identity::store::Store;
use crate::refresh::deadline::ReadDeadline;
use crate::refresh::read::read_file;
use crate::util::task::spawn_logged;

/// It lasts for as long as the route has the same source, so a changed route keeps its keys, and
/// with them those that it may fall back to.
pub(super) struct RouteIdentity {
    name: String,
    pub(super) source: ClientSettings,
    /// For an identity from Vault.
    session: Option<Arc<Session>>,
    keys: OnceLock<Keyloader>,
    /// It outlasts an attempt, or each would leave another thread on a dead mount.
    deadline: Mutex<ReadDeadline>,
}

/// The client that has logged in.
pub(super) type Session = OnceCell<Vault>;

impl RouteIdentity {
    /// Takes its session from `sessions`, or adds one.
    pub(super) fn new(name: &str, source: &ClientSettings, sessions: &mut Logins<Session>) -> Self {
        let session = source.vault_pki.as_ref().map(|_| {
            let login = source.bootstrap();
            sessions.find(&login).unwrap_or_else(|| sessions.add(login, Session::new()))
        });
        let (keys, deadline) = Default::default();
        Self { name: name.into(), source: source.clone(), session, keys, deadline }
    }

    /// An attempt runs to its end even if a reload drops the caller, since a login that is cut
    /// short may have spent its secret ID.
    pub(super) async fn load(
        self: &Arc<Self>,
        sources: &Arc<Settings>,
    ) -> Result<Keyloader, Error> {
        let identity = self.clone();
        let sources = sources.clone();
        let attempt = spawn_logged(async move { identity.attempt(&sources).await });
        attempt.await.map_err(|error| Error::new(ErrorKind::Io, error.to_string()))?
    }

    async fn attempt(&self, sources: &Settings) -> Result<Keyloader, Error> {
        // Also the turn to load, so that there is one keyloader.
        let mut deadline = self.deadline.lock().await;
        if let Some(keys) = self.keys.get() {
            return Ok(keys.clone());
        }
        self.touch_files(sources, &mut deadline).await?;
        let keys = match (&self.session, &self.source.vault_pki) {
            (Some(session), Some(asked)) => {
                let vault = session.get_or_try_init(|| sources.issuing_vault(&self.source));
                sources.issue(vault.await?, &self.name, &self.source, asked).await?
            }
            (None, _) | (_, None) => sources.keyloader(&self.name, &self.source).await?,
        };
        Ok(self.keys.get_or_init(|| keys).clone())
    }

    pub(super) fn is_loaded(&self) -> bool {
        self.keys.get().is_some()
    }

    /// Somebody has asked for a reload, and may have repaired a mount.
    pub(super) fn try_early(&self) {
        if let Ok(mut deadline) = self.deadline.try_lock() {
            deadline.try_early();
        }
    }

    /// Fails only if a read hangs. The load that follows explains any other fault.
    async fn touch_files(
        &self,
        sources: &Settings,
        deadline: &mut ReadDeadline,
    ) -> Result<(), Error> {
        let mut all = vec![self.source.clone()];
        if self.session.is_some() {
            all.push(sources.resolve(Product::Vault)?);
        }
        let paths: Vec<_> =
            all.iter_mut().flat_map(|it| it.paths_mut()).map(|it| it.clone()).collect();
        let files = paths.clone();
        let touched = deadline.run(&paths, move || {
            for file in files {
                let _ = read_file(&file);
            }
        });
        Ok(touched.await.map_err(|finding| LoadError::new(Store::subject(&self.name), finding))?)
    }
}

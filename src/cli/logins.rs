//! One session with Vault for each login, since a secret ID may be good only once.

use std::sync::{Arc, Weak};

use crate::config::client_settings::ClientSettings;

/// A session lasts for as long as a route or a certificate has it.
pub(super) struct Logins<S>(Vec<(ClientSettings, Weak<S>)>);

impl<S> Logins<S> {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn find(&self, login: &ClientSettings) -> Option<Arc<S>> {
        self.0.iter().filter(|(known, _)| known == login).find_map(|(_, session)| session.upgrade())
    }

    pub(super) fn all(&self) -> Vec<Arc<S>> {
        self.0.iter().filter_map(|(_, session)| session.upgrade()).collect()
    }

    pub(super) fn add(&mut self, login: ClientSettings, session: S) -> Arc<S> {
        self.0.retain(|(_, session)| session.strong_count() > 0);
        let session = Arc::new(session);
        self.0.push((login, Arc::downgrade(&session)));
        session
    }
}

//! Vault's typed calls.

use hyper::{Method, StatusCode};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::client::Vault;
use super::dialect::message;
use super::secret::{Secret, secret};
use crate::error::call::Error;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::request::ApiRequest;
use crate::hashicorp::wire::record;

impl Vault {
    /// The state of the first server that answers. Standby and sealed are answers here, not
    /// errors. Needs no token.
    pub async fn health(&self) -> Result<ServerHealth, Error> {
        self.request(Method::GET, "sys/health").send().await?.json()
    }

    /// Reads a path, such as `database/creds/app`. `None` if nothing is there.
    ///
    /// It is retried as any read is. Where each read makes new credentials, a lost reply can leave
    /// a spare lease to expire; [`ApiRequest::at_most_once`] avoids that.
    pub async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<Option<Secret<T>>, Error> {
        self.optional(self.escaped(Method::GET, escape_name(path))).await
    }

    /// Writes `body` to a path. `None` if Vault sends nothing back, or only warnings, which are
    /// then logged. For a login or a wrapped reply, `T` must be able to hold nothing, as `()` and `Value` can.
    pub async fn write<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &(impl Serialize + ?Sized),
    ) -> Result<Option<Secret<T>>, Error> {
        secret(&self.escaped(Method::POST, escape_name(path)).json(body).send().await?)
    }

    /// The names under a path. Folders end in `/`.
    ///
    /// OpenBao gives no more than a policy's `pagination_limit`, and does not say so. Under such a
    /// policy, page with [`request`](Self::request) and the parameter `after`.
    pub async fn list(&self, path: &str) -> Result<Vec<String>, Error> {
        Ok(self.listing::<Listing>(path).await?.keys)
    }

    /// Deletes a path.
    pub async fn delete(&self, path: &str) -> Result<(), Error> {
        let reply = self.escaped(Method::DELETE, escape_name(path)).send().await?;
        // It is done, whatever the reply says, and that is read only for its warnings.
        let _ = secret::<IgnoredAny>(&reply).map(|found| found.map(Secret::into_data));
        Ok(())
    }

    pub(super) async fn listing<T: DeserializeOwned + Default>(
        &self,
        path: &str,
    ) -> Result<T, Error> {
        let request = self.escaped(Method::GET, escape_name(path)).query("list", true);
        Ok(self.optional(request).await?.map(Secret::into_data).transpose()?.unwrap_or_default())
    }

    /// A 404 with no words means "nothing there". One with words is a mistake, such as a wrong mount.
    pub(super) async fn optional<T: DeserializeOwned>(
        &self,
        request: ApiRequest,
    ) -> Result<Option<Secret<T>>, Error> {
        let reply = request.accept(&[404]).send().await?;
        match reply.status() {
            StatusCode::NOT_FOUND if message(reply.bytes()).is_empty() => Ok(None),
            StatusCode::NOT_FOUND => Err(self.api.judge(&reply, None)),
            _ => secret(&reply),
        }
    }
}

record! {
    /// The reply of `sys/health`.
    #[derive(Debug)]
    pub struct ServerHealth {
        /// Whether Vault has been initialised.
        "initialized" initialized: bool,
        /// Whether this server is sealed.
        "sealed" sealed: bool,
        /// Whether this server is not the active one.
        "standby" standby: bool,
        /// Vault's version.
        "version" version: String,
        /// Empty while sealed.
        "cluster_name" cluster_name: String,
    }

    struct Listing {
        "keys" keys: Vec<String>,
    }
}

//! The KV secrets engine.

use std::fmt;

use hyper::Method;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::client::Vault;
use super::dialect::Complaint;
use super::secret::Secret;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::wire::record;
use crate::util::sync::lock;

impl Vault {
    /// The KV engine at `mount`, such as `secret`.
    pub fn kv(&self, mount: &str) -> Kv {
        Kv { vault: self.clone(), mount: mount.trim_matches('/').to_owned() }
    }
}

/// One mount of the KV engine. Vault is asked for the mount's version first. Version 1 keeps no
/// versions, so there each secret has version 0, and a check-and-set is an error.
#[derive(Clone, Debug)]
pub struct Kv {
    pub(super) vault: Vault,
    mount: String,
}

impl Kv {
    /// The latest version. `None` if there is none, or it was deleted.
    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &str,
    ) -> Result<Option<Versioned<T>>, Error> {
        self.get_version(path, 0).await
    }

    /// One version. `None` if there is no such version, or it was deleted.
    pub async fn get_version<T: DeserializeOwned>(
        &self,
        path: &str,
        version: u64,
    ) -> Result<Option<Versioned<T>>, Error> {
        if self.is_version_1().await? {
            self.unversioned(version == 0)?;
            let data =
                self.vault.read(&self.path("", path)).await?.map(Secret::into_data).transpose()?;
            return Ok(data.map(|data| Versioned { data, version: 0 }));
        }
        let request = self
            .vault
            .escaped(Method::GET, escape_name(&self.path("data", path)))
            .query("version", version);
        let stored =
            self.vault.optional::<Stored<T>>(request).await?.map(Secret::into_data).transpose()?;
        Ok(stored.and_then(|stored| {
            Some(Versioned {
                data: stored.data?,
                version: stored.metadata.unwrap_or_default().version,
            })
        }))
    }

    /// Writes a new version, and returns its number.
    pub async fn put(&self, path: &str, data: &(impl Serialize + ?Sized)) -> Result<u64, Error> {
        self.write(path, Update { data, options: None }).await
    }

    /// Writes only if the latest version is still `version`; with 0, only if there is none.
    /// Returns the new version's number, or `None` if it did not write.
    pub async fn put_cas(
        &self,
        path: &str,
        data: &(impl Serialize + ?Sized),
        version: u64,
    ) -> Result<Option<u64>, Error> {
        match self.write(path, Update { data, options: Some(Condition { cas: version }) }).await {
            Err(error) if Complaint::of(&error) == Some(Complaint::VersionMismatch) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// The names in a folder; `""` is the top. Folders end in `/`.
    pub async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        self.vault
            .list(&self.path(if self.is_version_1().await? { "" } else { "metadata" }, folder))
            .await
    }

    /// Marks the latest version as deleted. On version 1, the secret is gone for good.
    pub async fn delete(&self, path: &str) -> Result<(), Error> {
        self.vault
            .delete(&self.path(if self.is_version_1().await? { "" } else { "data" }, path))
            .await
    }

    async fn write<T: Serialize + ?Sized>(
        &self,
        path: &str,
        update: Update<'_, T>,
    ) -> Result<u64, Error> {
        if self.is_version_1().await? {
            self.unversioned(update.options.is_none())?;
            return self
                .vault
                .write::<IgnoredAny>(&self.path("", path), update.data)
                .await
                .map(|_| 0);
        }
        let written = self.vault.write::<Metadata>(&self.path("data", path), &update).await?;
        let not_v2 = || {
            Error::new(
                ErrorKind::InvalidReply,
                format!("{} gave no version, so it is not a KV version 2 mount", self.mount),
            )
        };
        Ok(written.ok_or_else(not_v2)?.into_data()?.version)
    }

    /// Where Vault will not say, as behind a proxy with a list of paths, it counts as version 2.
    async fn is_version_1(&self) -> Result<bool, Error> {
        let key = format!("{}/{}", self.vault.namespace.as_deref().unwrap_or_default(), self.mount);
        if lock(&self.vault.versioned_mounts).contains(&key) {
            return Ok(false);
        }
        let path = escape_name(&self.mount).map(|mount| format!("sys/internal/ui/mounts/{mount}"));
        let mount = match self.vault.escaped(Method::GET, path).send().await {
            Ok(reply) => reply.json::<Option<MountReply>>()?.unwrap_or_default().data,
            Err(error) if matches!(error.kind(), ErrorKind::TokenTooWeak | ErrorKind::NotFound) => {
                return Ok(false);
            }
            Err(error) => return Err(error),
        };
        // A mount can be upgraded, but never downgraded.
        if mount.options.version == "2" {
            lock(&self.vault.versioned_mounts).insert(key);
            return Ok(false);
        }
        Ok(mount.kind == "kv" || mount.kind == "generic")
    }

    fn unversioned(&self, is_fine: bool) -> Result<(), Error> {
        let why = || {
            Error::invalid(format!(
                "{} is a KV version 1 mount, which keeps no versions",
                self.mount
            ))
        };
        is_fine.then_some(()).ok_or_else(why)
    }

    /// Version 1 has no `kind`.
    fn path(&self, kind: &str, path: &str) -> String {
        let slash = if kind.is_empty() { "" } else { "/" };
        format!("{}/{kind}{slash}{}", self.mount, path.trim_start_matches('/'))
    }
}

/// One version of a KV secret. `Debug` leaves out the data.
#[derive(Clone)]
#[non_exhaustive]
pub struct Versioned<T> {
    /// The secret.
    pub data: T,
    /// Its version, for check-and-set.
    pub version: u64,
}

impl<T> fmt::Debug for Versioned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Versioned").field("version", &self.version).finish_non_exhaustive()
    }
}

#[derive(Deserialize)]
struct Stored<T> {
    data: Option<T>,
    metadata: Option<Metadata>,
}

#[derive(Serialize)]
struct Update<'a, T: ?Sized> {
    data: &'a T,
    #[serde(skip_serializing_if = "Option::is_none")]
    options: Option<Condition>,
}

#[derive(Serialize)]
struct Condition {
    cas: u64,
}

record! {
    struct Metadata {
        "version" version: u64,
    }

    struct MountReply {
        "data" data: Mount,
    }

    struct Mount {
        "type" kind: String,
        "options" options: MountOptions,
    }

    struct MountOptions {
        "version" version: String,
    }
}

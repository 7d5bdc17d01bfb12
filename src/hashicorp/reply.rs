use std::fmt;

use bytes::Bytes;
use hyper::header::HeaderMap;
use hyper::{Method, StatusCode, Uri};
use serde::de::DeserializeOwned;

use super::call_name::{call_name, shown_path};
use super::wire::undecodable;
use crate::error::call::Error;
use crate::net::address::Address;

/// A whole reply from Consul or Vault. Its `Debug` leaves out the body, which may hold secrets.
#[derive(Clone)]
pub struct ApiReply {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    pub(crate) origin: Origin,
}

/// The call that a reply answers, for the errors that only its reader finds.
#[derive(Clone)]
pub(crate) struct Origin {
    pub(super) method: Method,
    pub(super) uri: Uri,
    pub(super) server: Address,
}

impl ApiReply {
    /// The HTTP status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The headers.
    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    /// The body.
    pub fn bytes(&self) -> &Bytes {
        &self.body
    }

    /// The body as JSON. An empty body counts as `null`.
    ///
    /// # Errors
    /// When it does not fit `T`, or is nested more than 128 deep.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(if self.body.is_empty() { b"null" } else { &self.body })
            .map_err(|error| self.origin.attribute(undecodable(error)))
    }
}

impl Origin {
    /// `words` without the secrets of our path, which Vault quotes when it has no such mount.
    pub(super) fn withhold_path(&self, words: &str) -> String {
        let path = self.uri.path();
        words.replace(path.trim_start_matches("/v1/"), shown_path(path).trim_start_matches("/v1/"))
    }

    pub(crate) fn attribute(&self, error: Error) -> Error {
        error.at_server(&self.server).in_call(call_name(&self.method, self.uri.path()))
    }
}

impl fmt::Debug for ApiReply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ApiReply")
            .field("status", &self.status)
            .field("bytes", &self.body.len())
            .finish()
    }
}

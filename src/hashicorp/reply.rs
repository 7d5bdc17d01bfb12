use std::fmt;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::HeaderMap;
use serde::de::DeserializeOwned;

use super::wire::undecodable;
use crate::error::call::Error;

/// A whole reply from Consul or Vault. Its `Debug` leaves out the body, which may hold secrets.
#[derive(Clone)]
pub struct ApiReply {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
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
            .map_err(undecodable)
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

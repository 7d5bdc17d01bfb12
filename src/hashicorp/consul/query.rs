use std::fmt;
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::StatusCode;
use serde::de::DeserializeOwned;

use super::client::Consul;
use crate::error::call::Error;
use crate::hashicorp::reply::ApiReply;
use crate::hashicorp::request::ApiRequest;
use crate::hashicorp::watch::{Indexed, WATCH_WAIT, Watch};

/// A read from Consul. Await it for the value, block on an index, or watch it.
///
/// Where the token lacks the right to read, Consul gives a shorter list rather than an error.
/// [`Indexed::is_filtered`] tells.
#[must_use = "a query does nothing until it is awaited"]
pub struct Query<T> {
    consul: Consul,
    request: ApiRequest,
    decode: fn(&ApiReply) -> Result<T, Error>,
}

impl<T: DeserializeOwned + Default> Query<T> {
    pub(super) fn new(consul: &Consul, request: ApiRequest) -> Self {
        Self::decoded_by(consul, request, |reply| {
            Ok(reply.json::<Option<T>>()?.unwrap_or_default())
        })
    }
}

impl<T> Query<T> {
    pub(super) fn decoded_by(
        consul: &Consul,
        request: ApiRequest,
        decode: fn(&ApiReply) -> Result<T, Error>,
    ) -> Self {
        Self { consul: consul.clone(), request: request.accept(&[404]), decode }
    }

    /// Lets any server answer, even one that is behind or has no leader.
    pub fn stale(self) -> Self {
        self.param("stale", "")
    }

    /// Has the leader confirm that it still leads before it answers.
    pub fn consistent(self) -> Self {
        self.param("consistent", "")
    }

    /// Only instances with this tag.
    pub fn tag(self, tag: &str) -> Self {
        self.param("tag", tag)
    }

    /// Any other parameter, such as `filter` or `near`.
    pub fn param(self, name: &str, value: impl fmt::Display) -> Self {
        Self { request: self.request.query(name, value), ..self }
    }

    /// Reads the value with its index.
    pub async fn indexed(self) -> Result<Indexed<T>, Error> {
        let reply = self.request.send().await?;
        let index = reply
            .headers()
            .get("x-consul-index")
            .and_then(|index| index.to_str().ok()?.parse().ok());
        // A missing key is a 404 with an index to block on. An unknown path has none.
        if reply.status() == StatusCode::NOT_FOUND && index.is_none() {
            return Err(self.consul.api.judge(&reply, None));
        }
        Ok(Indexed {
            value: (self.decode)(&reply)?,
            index: index.unwrap_or(0),
            is_filtered: is_filtered(&reply),
        })
    }

    /// A blocking query: answers once the index has passed `index`, or after `wait` (at most
    /// 10 min) with the same value.
    pub async fn after(self, index: u64, wait: Duration) -> Result<Indexed<T>, Error> {
        self.param("index", index)
            .param("wait", format!("{}ms", wait.as_millis().clamp(1, 600_000)))
            .indexed()
            .await
    }

    /// The present value, and then each different one. Changes that come faster than they are
    /// read are merged.
    pub fn watch(self) -> Watch<Indexed<T>>
    where
        T: Clone + PartialEq + Send + 'static,
    {
        let keys = self.consul.api.client.servers().keys().clone();
        Watch::of_query(&keys, move |index| {
            Self { request: self.request.clone().once(index > 0), ..self.clone() }
                .after(index, WATCH_WAIT)
        })
    }
}

impl<T: Send + 'static> IntoFuture for Query<T> {
    type Output = Result<T, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { Ok(self.indexed().await?.value) })
    }
}

impl<T> Clone for Query<T> {
    fn clone(&self) -> Self {
        Self { consul: self.consul.clone(), request: self.request.clone(), decode: self.decode }
    }
}

impl<T> fmt::Debug for Query<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Query").field(&self.request).finish()
    }
}

pub(crate) fn is_filtered(reply: &ApiReply) -> bool {
    reply.headers().get("x-consul-results-filtered-by-acls").is_some_and(|value| value == "true")
}

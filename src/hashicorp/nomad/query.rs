use std::fmt;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::client::Nomad;
use super::request::Fields;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::watch::{Indexed, WATCH_WAIT, Watch};
use crate::hashicorp::wire::nullable;

/// A read from Nomad. Await it for the whole value, take it in pages, block on an index, or
/// watch it.
#[derive(Clone)]
#[must_use = "a query does nothing until it is awaited"]
pub struct Query<T> {
    nomad: Nomad,
    method: &'static str,
    fields: Fields,
    value: std::marker::PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned + Default + Send + 'static> Query<T> {
    pub(super) fn new(nomad: &Nomad, method: &'static str) -> Self {
        Self {
            nomad: nomad.clone(),
            method,
            fields: Fields::default(),
            value: std::marker::PhantomData,
        }
    }

    /// Lets any server answer, even one that is behind or has no leader.
    pub fn stale(self) -> Self {
        self.with("AllowStale", true)
    }

    /// Only items whose ID or path begins with `prefix`.
    pub fn prefix(self, prefix: &str) -> Self {
        self.with("Prefix", prefix)
    }

    /// Only items that match a filter expression, such as `Status == "running"`.
    pub fn filter(self, expression: &str) -> Self {
        self.with("Filter", expression)
    }

    /// Reads the value with its index.
    pub async fn indexed(self) -> Result<Indexed<T>, Error> {
        self.read(false).await.map(Reply::indexed)
    }

    /// A blocking query: answers once the index has passed `index`, or after `wait` (at most
    /// 5 min) with the same value.
    pub async fn after(self, index: u64, wait: Duration) -> Result<Indexed<T>, Error> {
        self.blocking(index, wait).indexed().await
    }

    /// The present value, and then each different one. Changes that come faster than they are
    /// read are merged.
    pub fn watch(self) -> Watch<Indexed<T>>
    where
        T: Clone + PartialEq,
    {
        Watch::of_query(&self.nomad.servers.keys().clone(), move |index| {
            let query = self.clone().blocking(index, WATCH_WAIT);
            async move { query.read(index > 0).await.map(Reply::indexed) }
        })
    }

    pub(super) fn with(self, name: &str, value: impl Into<rmpv::Value>) -> Self {
        Self { fields: self.fields.with(name, value), ..self }
    }

    fn blocking(self, index: u64, wait: Duration) -> Self {
        self.with("MinQueryIndex", index)
            .with("MaxQueryTime", wait.min(WATCH_WAIT).as_nanos().max(1) as u64)
    }

    async fn read(&self, once: bool) -> Result<Reply<T>, Error> {
        self.nomad.invoke(self.method, &self.fields, once).await
    }
}

impl<I: DeserializeOwned + Send + 'static> Query<Vec<I>> {
    /// Up to `size` items: the first, or those from the [`Page::next`] of the page before.
    pub async fn page(self, size: u16, from: Option<&str>) -> Result<Page<I>, Error> {
        let reply = self
            .with("PerPage", size.max(1))
            .with("NextToken", from.unwrap_or_default())
            .read(false)
            .await?;
        if from.is_some_and(|from| !from.is_empty() && from == reply.next_token) {
            return Err(Error::new(ErrorKind::InvalidReply, "the server gave the same page again"));
        }
        Ok(Page {
            items: reply.value.unwrap_or_default(),
            next: Some(reply.next_token).filter(|token| !token.is_empty()),
        })
    }
}

impl<T: DeserializeOwned + Default + Send + 'static> IntoFuture for Query<T> {
    type Output = Result<T, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { Ok(self.indexed().await?.value) })
    }
}

impl<T> fmt::Debug for Query<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Query").field(&self.method).finish()
    }
}

/// A part of a list.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page<T> {
    /// This page's items.
    pub items: Vec<T>,
    /// Where the next page begins, or `None` after the last.
    pub next: Option<String>,
}

/// Each read's reply has its value under one of these names.
#[derive(Deserialize)]
struct Reply<T> {
    #[serde(rename = "Data", alias = "Nodes", alias = "Jobs", alias = "Job", alias = "Services")]
    value: Option<T>,
    #[serde(rename = "Index", default, deserialize_with = "nullable")]
    index: u64,
    #[serde(rename = "NextToken", default, deserialize_with = "nullable")]
    next_token: String,
}

impl<T: Default> Reply<T> {
    fn indexed(self) -> Indexed<T> {
        // A table that was never written has index 0, on which a query would not block.
        Indexed { value: self.value.unwrap_or_default(), index: self.index.max(1) }
    }
}

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::client::Nomad;
use super::json::to_json;
use super::request::Fields;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::watch::{Indexed, WATCH_WAIT, Watch};
use crate::hashicorp::wire::{nullable, undecodable};
use crate::net::retry::Call;

impl Nomad {
    /// Any read as a [`Query`], to block on it or watch it. `field` is where its reply has the
    /// value, which is decoded from what [`call_json`](Self::call_json) would give.
    ///
    /// ```no_run
    /// # async fn run(nomad: freshtls::Nomad) -> Result<(), freshtls::Error> {
    /// use serde_json::{Value, json};
    ///
    /// let query = nomad.query::<Vec<Value>>("Job.Allocations", &json!({"JobID": "web"}), "Allocations")?;
    /// let allocations = query.watch().recv().await?.value;
    /// # Ok(()) }
    /// ```
    ///
    /// It is retried whatever its name, so `method` must not write.
    ///
    /// # Errors
    /// When `arguments` is not `&()`, a map or a struct.
    pub fn query<T: DeserializeOwned + Default + Send + 'static>(
        &self,
        method: &str,
        arguments: &(impl Serialize + ?Sized),
        field: &str,
    ) -> Result<Query<T>, Error> {
        Ok(Query {
            fields: Fields::of(arguments)?,
            field: Some(field.into()),
            ..Query::new(self, method)
        })
    }
}

/// A read from Nomad. Await it for the whole value, take it in pages, block on an index, or
/// watch it.
#[derive(Clone)]
#[must_use = "a query does nothing until it is awaited"]
pub struct Query<T> {
    nomad: Nomad,
    method: Arc<str>,
    /// Where the reply has the value, if that is none of the usual places.
    field: Option<Arc<str>>,
    fields: Fields,
    value: std::marker::PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned + Default + Send + 'static> Query<T> {
    pub(super) fn new(nomad: &Nomad, method: &str) -> Self {
        Self {
            nomad: nomad.clone(),
            method: method.into(),
            field: None,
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
        let call = Call { once, ..Call::READ };
        let Some(field) = &self.field else {
            return self.nomad.invoke(&self.method, &self.fields, call).await;
        };
        let read = |reply| Reply::in_field(to_json(reply), field);
        self.nomad.invoke_and(&self.method, &self.fields, call, read).await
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

impl<T: DeserializeOwned> Reply<T> {
    fn in_field(mut reply: Value, field: &str) -> Result<Self, Error> {
        let Some(value) = reply.get_mut(field).map(Value::take) else {
            let names = Vec::from_iter(
                reply.as_object().into_iter().flatten().map(|(name, _)| name.as_str()),
            );
            let others = if names.is_empty() {
                "nor any other".into()
            } else {
                format!("but {}", names.join(", "))
            };
            let message = format!("the reply has no field {field}, {others}");
            return Err(Error::new(ErrorKind::InvalidReply, message));
        };
        Ok(Self {
            value: Option::deserialize(value).map_err(undecodable)?,
            index: reply.get("Index").and_then(Value::as_u64).unwrap_or(0),
            next_token: reply.get("NextToken").and_then(Value::as_str).unwrap_or_default().into(),
        })
    }
}

impl<T: Default> Reply<T> {
    fn indexed(self) -> Indexed<T> {
        // A table that was never written has index 0, on which a query would not block.
        Indexed {
            value: self.value.unwrap_or_default(),
            index: self.index.max(1),
            is_filtered: false,
        }
    }
}

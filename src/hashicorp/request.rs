//! The generic request to Consul or Vault.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Request, Response};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::Serialize;

use super::api::{Api, RESERVED, sensitive};
use super::call_name::{call_name, shown_path};
use super::reply::{ApiReply, Origin};
use crate::error::call::Error;
use crate::http::long_poll::blocking_wait;
use crate::http::request_body::Payload;
use crate::http::response_body::ResponseBody;
use crate::http::semantics::is_read;
use crate::net::retry::Call;

/// A request to any path of Consul or Vault, with the client's token, failover and retries.
#[derive(Clone)]
#[must_use = "a request does nothing until it is sent"]
pub struct ApiRequest {
    api: Arc<Api>,
    method: Method,
    /// The path and query, or the first mistake in building the request.
    target: Result<String, Error>,
    headers: HeaderMap,
    body: Bytes,
    repeatable: bool,
    once: bool,
    timeout: Option<Duration>,
    accept: &'static [u16],
}

impl ApiRequest {
    /// `path` is a URL path as the user typed it: only what a URL cannot hold is escaped.
    pub(crate) fn typed_by_user(api: &Arc<Api>, method: Method, path: &str) -> Self {
        const ILLEGAL: &AsciiSet =
            &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'<').add(b'>').add(b'`');
        let scheme = path.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
        if matches!(scheme.as_deref(), Some("http" | "https")) {
            let fix = "give the path alone; for one server, make a client with only its address";
            let error = Error::invalid("a URL is given where a path belongs").with_fix(fix);
            return Self::new(api, method, Err(error));
        }
        let path = path.trim_start_matches('/');
        Self::new(
            api,
            method,
            Ok(utf8_percent_encode(path.strip_prefix("v1/").unwrap_or(path), ILLEGAL).to_string()),
        )
    }

    /// `path` is below `/v1/`, and escaped.
    pub(crate) fn new(api: &Arc<Api>, method: Method, path: Result<String, Error>) -> Self {
        Self {
            api: api.clone(),
            repeatable: is_read(&method),
            method,
            target: path.map(|path| format!("/v1/{path}")),
            headers: api.headers.clone(),
            body: Bytes::new(),
            once: false,
            timeout: None,
            accept: &[],
        }
    }

    /// Adds a query parameter. Both parts are escaped.
    pub fn query(mut self, name: &str, value: impl fmt::Display) -> Self {
        if let Ok(target) = &mut self.target {
            target.push(if target.contains('?') { '&' } else { '?' });
            target.extend(utf8_percent_encode(name, RESERVED).chain(["="]));
            target.extend(utf8_percent_encode(&value.to_string(), RESERVED));
        }
        self
    }

    /// Sets a header.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        let name = HeaderName::try_from(name)
            .map_err(|_| Error::invalid(format!("\"{name}\" is not a header name")));
        match name.and_then(|name| Ok((name, sensitive(value)?))) {
            Ok((name, value)) => drop(self.headers.insert(name, value)),
            Err(error) => self.target = self.target.and(Err(error)),
        }
        self
    }

    /// Sends `value` as JSON.
    pub fn json(mut self, value: &(impl Serialize + ?Sized)) -> Self {
        self.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        match serde_json::to_vec(value) {
            Ok(body) => self.body = body.into(),
            Err(error) => {
                self.target =
                    self.target.and(Err(Error::invalid(format!("the body is not JSON: {error}"))))
            }
        }
        self
    }

    /// Sends these bytes.
    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// Says that doing this twice is harmless, so that it is retried as a read is.
    pub fn repeatable(self) -> Self {
        Self { repeatable: true, ..self }
    }

    /// Has a GET retried only as a write is, for one that makes something each time, such as
    /// Vault's dynamic credentials.
    pub fn at_most_once(self) -> Self {
        Self { repeatable: false, ..self }
    }

    /// A limit for the whole call, in place of the client's timeout and a blocking query's wait.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sends the request, and reads the whole reply.
    ///
    /// Dropping the future cancels it and fails no other call; a write may still be applied.
    ///
    /// # Errors
    /// When no server answers, or the status is not 2xx.
    pub async fn send(self) -> Result<ApiReply, Error> {
        let api = self.api.clone();
        self.send_and(|response, origin| api.read_whole(response, origin)).await
    }

    /// As [`send`](Self::send), but returns with the head of the response. Its body comes as it
    /// arrives, with no limit on size or time.
    ///
    /// # Errors
    /// When no server answers, or the status is not 2xx.
    pub async fn stream(self) -> Result<Response<ResponseBody>, Error> {
        self.send_and(|response, _| std::future::ready(Ok(response))).await
    }

    async fn send_and<T, F: Future<Output = Result<T, Error>>>(
        self,
        read: impl Fn(Response<ResponseBody>, Origin) -> F,
    ) -> Result<T, Error> {
        let target = self.target?;
        let request = Request::builder().method(self.method).uri(target).body(());
        let (mut head, ()) = request
            .map_err(|error| Error::invalid(format!("the path is not valid: {error}")))?
            .into_parts();
        head.headers = self.headers;
        if self.body.is_empty() && !is_read(&head.method) {
            head.headers.insert(CONTENT_LENGTH, 0.into());
        }
        let call = Call {
            repeatable: self.repeatable,
            once: self.once,
            wait: blocking_wait(&head.uri),
            timeout: self.timeout,
            ..Call::READ
        };
        let payload = Payload::Whole(self.body);
        let method = head.method.clone();
        let uri = head.uri.clone();
        let steps = self.api.send(head, &payload, (call, self.accept), read);
        let outcome = self.api.client.servers().within(call, steps).await;
        outcome.map_err(|error| error.in_call(call_name(&method, uri.path())))
    }

    /// Statuses that are answers, not errors.
    pub(crate) fn accept(self, accept: &'static [u16]) -> Self {
        Self { accept, ..self }
    }

    #[cfg(feature = "consul")]
    pub(crate) fn once(self, once: bool) -> Self {
        Self { once, ..self }
    }

    pub(crate) fn path(&self) -> Option<&str> {
        self.target.as_deref().ok()?.split('?').next()
    }
}

impl fmt::Debug for ApiRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ApiRequest")
            .field("method", &self.method)
            .field("path", &self.path().map(shown_path))
            .finish_non_exhaustive()
    }
}

//! What Consul and Vault share: a token on each request, replies read whole, errors judged.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use hyper::header::{CONTENT_LENGTH, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode, Uri};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::ExposeSecret;

use super::reply::{ApiReply, Origin};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::http::client::Client;
use crate::http::request_body::Payload;
use crate::http::response_body::ResponseBody;
use crate::http::semantics::is_health_report;
use crate::net::pool::Checkout;
use crate::net::retry::Call;
use crate::token::refusal::{advice, scrub};
use crate::token::value::{Secret, Token};

#[derive(Clone, Debug)]
pub(crate) struct Api {
    pub(crate) client: Client,
    pub(crate) token: Option<Token>,
    /// Sent with every request.
    pub(crate) headers: HeaderMap,
    pub(crate) dialect: &'static Dialect,
}

/// Where the two servers differ.
#[derive(Debug)]
pub(crate) struct Dialect {
    pub(crate) product: &'static str,
    pub(crate) token_header: HeaderName,
    /// The words in the body of an error.
    pub(crate) message: fn(&[u8]) -> Cow<'_, str>,
    /// Refines the kind that the status alone suggests, by those words.
    pub(crate) judge: fn(StatusCode, &str) -> Option<ErrorKind>,
    /// Adds the typed cause that those words stand for, if a caller acts on it.
    pub(crate) add_cause: fn(Error, &str) -> Error,
    /// Where a token looks itself up.
    pub(crate) own_token: &'static str,
    /// Whether a denial at this path may be wrong about the token being dead or alive.
    pub(crate) is_doubtful: fn(&str, &Error) -> bool,
}

impl Api {
    /// The same connections, with more headers on each request.
    pub(crate) fn with_headers(&self, headers: HeaderMap) -> Arc<Self> {
        let mut api = self.clone();
        api.headers.extend(headers);
        for value in api.headers.values_mut() {
            value.set_sensitive(true);
        }
        Arc::new(api)
    }

    /// Sends a request, and has `read` take the response. Statuses other than 2xx and those in
    /// `accept` are errors.
    pub(super) async fn send<T, F: Future<Output = Result<T, Error>>>(
        &self,
        mut head: Parts,
        payload: &Payload,
        (call, accept): (Call, &[u16]),
        read: impl Fn(Response<ResponseBody>, Origin) -> F,
    ) -> Result<T, Error> {
        let mut asked_itself = false;
        let mut looked_again = false;
        // A token that the caller has set on this request beats the client's.
        let callers = head
            .headers
            .get(&self.dialect.token_header)
            .map(|value| Secret::new(String::from_utf8_lossy(value.as_bytes()).as_ref().into()));
        let token = self.token.as_ref().filter(|_| callers.is_none());
        loop {
            let secret = token.map(Token::secret).or_else(|| callers.clone());
            if let Some(secret) = &secret {
                head.headers.insert(&self.dialect.token_header, sensitive(secret.expose_secret())?);
            }
            let mut error =
                match self.run(&head, payload, (call, accept), secret.as_ref(), &read).await {
                    Ok(reply) => return Ok(reply),
                    Err(error) => error,
                };
            if secret.is_some()
                && (self.dialect.is_doubtful)(head.uri.path(), &error)
                && !std::mem::replace(&mut asked_itself, true)
            {
                match (Box::pin(self.look_up_token(&head, secret.as_ref())).await, error.kind()) {
                    // A server that has just started knows no token for a moment.
                    (Ok(()), ErrorKind::TokenDead) => continue,
                    (Err(why), ErrorKind::TokenDead) if why.is_transient() => {
                        return Err(why.unprocessed());
                    }
                    (Err(why), _) if (self.dialect.is_doubtful)("", &why) => {
                        error = error.with_kind(ErrorKind::TokenDead)
                    }
                    _ => {}
                }
            }
            if !Token::earns_retry(token, secret.as_ref(), &error, &mut looked_again).await {
                return Err(self.advise(error, &head));
            }
        }
    }

    async fn run<T, F: Future<Output = Result<T, Error>>>(
        &self,
        head: &Parts,
        payload: &Payload,
        (call, accept): (Call, &[u16]),
        secret: Option<&Secret>,
        read: &impl Fn(Response<ResponseBody>, Origin) -> F,
    ) -> Result<T, Error> {
        let attempt = async |checkout: Checkout<_>, resend| {
            let server = checkout.address().clone();
            let origin = Origin { method: head.method.clone(), uri: head.uri.clone(), server };
            let response = self.client.attempt(checkout, head, payload, resend).await?;
            if response.status().is_success() || accept.contains(&response.status().as_u16()) {
                return read(response, origin).await;
            }
            Err(self.judge(&self.read_whole(response, origin).await?, secret))
        };
        // Only now is the head complete, with its token.
        let call = Call { sharing: self.client.sharing(head, payload), ..call };
        // The rest of a path may hold a key's name, or even a token.
        let endpoint = head.uri.path().split('/').nth(2).unwrap_or_default();
        self.client.servers().run(call, (head.method.as_str(), endpoint), &attempt).await
    }

    pub(super) async fn read_whole(
        &self,
        response: Response<ResponseBody>,
        origin: Origin,
    ) -> Result<ApiReply, Error> {
        let (head, body) = response.into_parts();
        let body = body.bytes(self.client.servers().options().max_reply_bytes).await?;
        Ok(ApiReply { status: head.status, headers: head.headers, body, origin })
    }

    /// Asks about the token that `denied` was sent with. The reply holds the secret, and is not read.
    async fn look_up_token(&self, denied: &Parts, secret: Option<&Secret>) -> Result<(), Error> {
        let (mut head, ()) = Request::new(()).into_parts();
        (head.uri, head.headers) =
            (Uri::from_static(self.dialect.own_token), denied.headers.clone());
        head.headers.remove(CONTENT_LENGTH);
        let discard =
            |response, origin| async { self.read_whole(response, origin).await.map(drop) };
        self.run(&head, &Payload::Whole(Bytes::new()), (Call::READ, &[]), secret, &discard).await
    }

    fn advise(&self, error: Error, head: &Parts) -> Error {
        // A login takes no token, so a missing one is not its fault.
        if self.token.is_none() && head.uri.path().ends_with("/login") {
            return error;
        }
        let advice = advice(error.kind(), self.token.as_ref());
        error.adding(&advice)
    }

    pub(crate) fn judge(&self, reply: &ApiReply, secret: Option<&Secret>) -> Error {
        let current = self.token.as_ref().map(Token::secret);
        let words = reply.origin.withhold_path(&(self.dialect.message)(&reply.body));
        let words = scrub(&words, secret.or(current.as_ref()));
        let kind =
            (self.dialect.judge)(reply.status, &words).unwrap_or(match reply.status.as_u16() {
                429 | 503 if is_health_report(reply.origin.uri.path()) => ErrorKind::Rejected,
                401 | 403 => ErrorKind::TokenTooWeak,
                404 => ErrorKind::NotFound,
                429 => ErrorKind::RateLimited,
                502..=504 => ErrorKind::Unavailable,
                _ => ErrorKind::Rejected,
            });
        let colon = if words.is_empty() { "" } else { ": " };
        let product = self.dialect.product;
        let error = Error::new(kind, format!("{product} answered {}{colon}{words}", reply.status))
            .with_status(Some(reply.status.as_u16()))
            .with_server_message(&words)
            .with_retry_after(retry_after(&reply.headers));
        let error = reply.origin.attribute((self.dialect.add_cause)(error, &words));
        // Vault's 412 says that this node is behind, and has done nothing.
        if reply.status == StatusCode::PRECONDITION_FAILED { error.unprocessed() } else { error }
    }
}

/// A header value that `Debug` and HTTP/2's header table keep to themselves.
pub(crate) fn sensitive(text: &str) -> Result<HeaderValue, Error> {
    let mut value = HeaderValue::from_str(text)
        .map_err(|_| Error::invalid("a header may not hold control characters"))?;
    value.set_sensitive(true);
    Ok(value)
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().map(Duration::from_secs).ok().or_else(date)
}

/// A user's key, name or path as part of a URL path. Its slashes stay.
pub(crate) fn escape_path(text: &str) -> Result<String, Error> {
    // Servers resolve these even when they are escaped, which would reach another endpoint.
    if text.split('/').any(|segment| segment == "." || segment == "..") || text.contains("//") {
        return Err(Error::invalid(format!(
            "\"{text}\" may not hold \".\", \"..\" or nothing between slashes"
        )));
    }
    const KEEP_SLASH: &AsciiSet = &RESERVED.remove(b'/');
    Ok(utf8_percent_encode(text.trim_start_matches('/'), KEEP_SLASH).to_string())
}

/// As [`escape_path`], where nothing would mean "everything".
pub(crate) fn escape_name(text: &str) -> Result<String, Error> {
    Some(escape_path(text)?)
        .filter(|name| !name.is_empty())
        .ok_or_else(|| Error::invalid("a key, name or path may not be empty"))
}

pub(super) const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

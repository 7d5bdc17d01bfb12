//! What Consul and Vault share: a token on each request, replies read whole, errors judged.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use hyper::header::{HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use hyper::http::request::Parts;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::ExposeSecret;

use super::reply::ApiReply;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::http::client::Client;
use crate::http::request_body::Payload;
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
}

impl Api {
    /// Sends a request. Statuses other than 2xx and those in `accept` are errors.
    pub(super) async fn send(
        &self,
        mut head: Parts,
        payload: &Payload,
        call: Call,
        accept: &[u16],
    ) -> Result<ApiReply, Error> {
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
            let servers = self.client.servers();
            let attempt = async |checkout, resend| {
                let (head, body) =
                    self.client.attempt(checkout, &head, payload, resend).await?.into_parts();
                let body = body.bytes(servers.options().max_reply_bytes).await?;
                let reply = ApiReply { status: head.status, headers: head.headers, body };
                if reply.status.is_success() || accept.contains(&reply.status.as_u16()) {
                    return Ok(reply);
                }
                Err(self.judge(&reply, secret.as_ref()))
            };
            match servers.run(call, &attempt).await {
                Err(error)
                    if Token::earns_retry(token, secret.as_ref(), &error, &mut looked_again)
                        .await => {}
                outcome => return outcome,
            }
        }
    }

    pub(crate) fn judge(&self, reply: &ApiReply, secret: Option<&Secret>) -> Error {
        let current = self.token.as_ref().map(Token::secret);
        let words = scrub(&(self.dialect.message)(&reply.body), secret.or(current.as_ref()));
        let kind =
            (self.dialect.judge)(reply.status, &words).unwrap_or(match reply.status.as_u16() {
                401 | 403 => ErrorKind::TokenTooWeak,
                404 => ErrorKind::NotFound,
                429 => ErrorKind::RateLimited,
                502..=504 => ErrorKind::Unavailable,
                _ => ErrorKind::Rejected,
            });
        let colon = if words.is_empty() { "" } else { ": " };
        let advice = advice(kind, self.token.as_ref());
        let product = self.dialect.product;
        let error =
            Error::new(kind, format!("{product} answered {}{colon}{words}{advice}", reply.status))
                .with_status(Some(reply.status.as_u16()))
                .with_retry_after(retry_after(&reply.headers));
        let error = (self.dialect.add_cause)(error, &words);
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

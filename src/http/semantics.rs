//! What a request or a redirect means for retries.

use std::time::Duration;

use hyper::header::LOCATION;
use hyper::http::request::Parts;
use hyper::{Method, Response, Uri};
use percent_encoding::percent_decode_str;

use crate::net::address::Address;
use crate::net::retry::Resend;
use crate::util::time::parse_duration;

pub(crate) fn is_read(method: &Method) -> bool {
    matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS) || method == "LIST"
}

/// The origin in a redirect to the same path on another server, as a standby sends it. Any other
/// redirect is the caller's business.
pub(crate) fn other_server<B>(response: &Response<B>, asked: &Uri) -> Option<Address> {
    // Only a 307 or 308 is told which server it came from.
    let answered: &Address = response.extensions().get()?;
    let location: Uri = response.headers().get(LOCATION)?.as_bytes().try_into().ok()?;
    let origin =
        Address::url(&format!("{}://{}", location.scheme_str()?, location.authority()?)).ok()?;
    let is_asked = |path: &str| percent_decode_str(path).eq(percent_decode_str(asked.path()));
    let same_path = is_asked(location.path())
        || location.path().strip_prefix(&answered.prefix).is_some_and(is_asked);
    (same_path && !origin.same_origin(answered)).then_some(origin)
}

/// How long Consul or Nomad may hold the reply to a request for `uri`.
pub(crate) fn blocking_wait(uri: &Uri) -> Duration {
    let index = parameter(uri, "index").or(parameter(uri, "hash"));
    if index.is_none_or(|index| index == "0") {
        return Duration::ZERO;
    }
    // Other servers have parameters of those names too.
    let unstated = if uri.path().contains("/v1/") { MAX_WAIT } else { Duration::ZERO };
    stated_wait(uri).unwrap_or(unstated)
}

/// The URI for sending a blocking query again, so that it ends when the first would have.
pub(crate) fn with_wait_left(uri: &Uri, resend: Resend) -> Option<Uri> {
    let left = resend.wait_left(|| stated_wait(uri).unwrap_or(DEFAULT_WAIT))?;
    let others: Vec<_> =
        uri.query()?.split('&').filter(|pair| !pair.starts_with("wait=")).collect();
    format!("{}?{}&wait={}ms", uri.path(), others.join("&"), left.as_millis()).parse().ok()
}

fn stated_wait(uri: &Uri) -> Option<Duration> {
    let text = percent_decode_str(parameter(uri, "wait")?).decode_utf8_lossy();
    let wait = parse_duration(&text)?;
    (!wait.is_zero()).then_some(wait.min(MAX_WAIT))
}

fn parameter<'a>(uri: &'a Uri, name: &str) -> Option<&'a str> {
    let mut pairs = uri.query()?.split('&').filter_map(|pair| pair.split_once('='));
    pairs.find(|(key, _)| *key == name).map(|(_, value)| value)
}

/// Whether a server may close a whole HTTP/2 connection over this head, as nginx does when one
/// of its fields outgrows a buffer of 8 KiB.
pub(crate) fn is_oversized(head: &Parts) -> bool {
    let target = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    let fields = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
    target + fields.sum::<usize>() > MAX_SHARED_HEAD_BYTES
}

const DEFAULT_WAIT: Duration = Duration::from_secs(300);
const MAX_WAIT: Duration = Duration::from_secs(600);
const MAX_SHARED_HEAD_BYTES: usize = 8000;

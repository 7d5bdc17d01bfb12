//! A long poll: a read with an `index` or `hash` parameter, which the server holds for up to `wait`.

use std::time::Duration;

use hyper::Uri;
use percent_encoding::percent_decode_str;

use crate::net::retry::Resend;
use crate::util::time::parse_duration;

/// How long the server may hold the reply to a request for `uri`.
pub(crate) fn blocking_wait(uri: &Uri) -> Duration {
    let index = parameter(uri, "index").or(parameter(uri, "hash"));
    if index.is_none_or(|index| index == "0") {
        return Duration::ZERO;
    }
    // Other servers have parameters of those names too.
    let unstated = if uri.path().contains("/v1/") { MAX_WAIT } else { Duration::ZERO };
    stated_wait(uri).unwrap_or(unstated)
}

/// The URI for sending a long poll again, so that it ends when the first would have.
pub(super) fn with_wait_left(uri: &Uri, resend: Resend) -> Option<Uri> {
    with_wait(uri, resend.wait_left(|| stated_wait(uri).unwrap_or(DEFAULT_WAIT))?)
}

pub(crate) fn with_wait(uri: &Uri, wait: Duration) -> Option<Uri> {
    let others: Vec<_> =
        uri.query()?.split('&').filter(|pair| !pair.starts_with("wait=")).collect();
    format!("{}?{}&wait={}ms", uri.path(), others.join("&"), wait.as_millis()).parse().ok()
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

const DEFAULT_WAIT: Duration = Duration::from_secs(300);
const MAX_WAIT: Duration = Duration::from_secs(600);

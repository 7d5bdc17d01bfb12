//! The requests that a route passes, if it has a list of them.

use hyper::header::{HeaderName, UPGRADE};
use hyper::{Method, Request};
use percent_encoding::percent_decode_str;

use crate::error::call::Error;

pub(crate) struct AllowList(Vec<Rule>);

struct Rule {
    method: Method,
    path: String,
    /// It stands for everything below `path`, which then ends in a slash.
    is_prefix: bool,
}

impl AllowList {
    /// `None` for an empty list, which passes everything.
    pub(crate) fn parse(rules: &[String]) -> Result<Option<Self>, Error> {
        let rules = rules.iter().map(|text| {
            Rule::parse(text).ok_or_else(|| {
                Error::invalid(format!(
                    "\"{text}\" is not a request to allow. Fix: give a method and a plain path with no query, \
                     as in 'GET /v1/status' or 'GET /v1/kv/*'"
                ))
            })
        });
        Ok(Some(Self(rules.collect::<Result<_, _>>()?)).filter(|list| !list.0.is_empty()))
    }

    pub(crate) fn allows<B>(&self, request: &Request<B>) -> bool {
        let (method, path) = (request.method(), request.uri().path());
        // Each of these could turn a listed request into another one behind our back.
        let changes_meaning = |name: &HeaderName| {
            let name = name.as_str().replace('_', "-");
            let is_upgrade = name == "upgrade" && request.headers()[UPGRADE] != "h2c";
            is_upgrade
                || (name.starts_with("x-") && name.contains("method"))
                || ["x-original-url", "x-rewrite-url"].contains(&name.as_str())
        };
        let is_listed = |rule: &Rule| {
            rule.method == method
                && if rule.is_prefix { path.starts_with(&rule.path) } else { path == rule.path }
        };
        is_plain(path)
            && self.0.iter().any(is_listed)
            && !request.headers().keys().any(changes_meaning)
    }
}

impl Rule {
    fn parse(text: &str) -> Option<Self> {
        let [method, path] = text.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        let is_prefix = path.ends_with("/*");
        let path = if is_prefix { &path[..path.len() - 1] } else { path };
        let method = method.to_ascii_uppercase().parse().ok().filter(|_| !method.contains('*'))?;
        (is_plain(path) && !path.contains(['*', '?', '#'])).then(|| Self {
            method,
            path: path.into(),
            is_prefix,
        })
    }
}

/// Whether every server takes this path for what it looks like.
fn is_plain(path: &str) -> bool {
    let is_plain_segment = |segment: &str| {
        let decoded = percent_decode_str(segment).decode_utf8_lossy();
        decoded != "." && decoded != ".." && !decoded.contains(['/', '\\', ';', '%', '\0'])
    };
    path.starts_with('/') && !path.contains("//") && path.split('/').all(is_plain_segment)
}

//! The requests that a route passes, if it has a list of them.

use hyper::header::{HeaderName, UPGRADE};
use hyper::{Method, Request};
use percent_encoding::percent_decode_str;

use crate::error::call::Error;
use crate::proxy::egress::headers::with_hyphens;

#[derive(Debug)]
pub(crate) struct AllowList(Vec<Rule>);

#[derive(Debug)]
struct Rule {
    method: Method,
    path: String,
    /// It stands for everything below `path`, which then ends in a slash.
    is_prefix: bool,
    /// The parameters as they are written, such as `raw` or `index=*`. `None` is `?*`, and passes any query.
    query: Option<Vec<String>>,
}

impl AllowList {
    /// `None` for an empty list, which passes everything.
    pub(crate) fn parse(rules: &[String]) -> Result<Option<Self>, Error> {
        let rules = rules.iter().map(|text| {
            Rule::parse(text).ok_or_else(|| {
                Error::invalid(format!("\"{text}\" is not a request to allow")).with_fix(
                    "give a method and a plain path, as in 'GET /v1/status', 'GET /v1/kv/*' or \
                     'GET /v1/kv/app?raw&index=*'",
                )
            })
        });
        Ok(Some(Self(rules.collect::<Result<_, _>>()?)).filter(|list| !list.0.is_empty()))
    }

    pub(crate) fn allows<B>(&self, request: &Request<B>) -> bool {
        let method = request.method();
        let path = request.uri().path();
        // Each of these could turn a listed request into another one behind our back.
        let changes_meaning = |name: &HeaderName| {
            let name = with_hyphens(name);
            let is_upgrade = name == "upgrade" && request.headers()[UPGRADE] != "h2c";
            is_upgrade
                || (name.starts_with("x-") && name.contains("method"))
                || ["x-original-url", "x-rewrite-url"].contains(&name.as_str())
        };
        let is_listed = |rule: &Rule| {
            rule.method == method
                && if rule.is_prefix { path.starts_with(&rule.path) } else { path == rule.path }
                && rule.allows_query(request.uri().query().unwrap_or_default())
        };
        is_plain(path)
            && self.0.iter().any(is_listed)
            && !request.headers().keys().any(changes_meaning)
    }
}

impl Rule {
    fn parse(text: &str) -> Option<Self> {
        let [method, path] = text.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        let (path, query) = match path.split_once('?') {
            Some((path, "*")) => (path, None),
            Some((path, query)) => {
                (path, Some(parameters(query).map(String::from).collect::<Vec<_>>()))
            }
            None => (path, Some(Vec::new())),
        };
        let is_prefix = path.ends_with("/*");
        let path = if is_prefix { &path[..path.len() - 1] } else { path };
        let method: Method =
            method.to_ascii_uppercase().parse().ok().filter(|_| !method.contains('*'))?;
        let is_parameter =
            |text: &String| !text.strip_suffix("=*").unwrap_or(text).contains(['*', '?', '#', ';']);
        let is_valid = method != Method::CONNECT
            && is_plain(path)
            && !path.contains(['*', '#'])
            && query.iter().flatten().all(is_parameter);
        is_valid.then(|| Self { method, path: path.into(), is_prefix, query })
    }

    /// Nothing is decoded, so another spelling is another parameter.
    fn allows_query(&self, query: &str) -> bool {
        let Some(listed) = &self.query else { return true };
        let is_listed = |given: &str| {
            listed.iter().any(|rule| match rule.strip_suffix('*') {
                Some(start) => given.starts_with(start),
                None => given == rule,
            })
        };
        let is_given =
            |rule: &String| rule.ends_with('*') || parameters(query).any(|it| it == rule);
        // Some servers split at a semicolon too.
        !query.contains(';') && parameters(query).all(is_listed) && listed.iter().all(is_given)
    }
}

fn parameters(query: &str) -> impl Iterator<Item = &str> {
    query.split('&').filter(|parameter| !parameter.is_empty())
}

/// Whether every server takes this path for what it looks like.
fn is_plain(path: &str) -> bool {
    let is_plain_segment = |segment: &str| {
        let decoded = percent_decode_str(segment).decode_utf8_lossy();
        decoded != "." && decoded != ".." && !decoded.contains(['/', '\\', ';', '%', '\0'])
    };
    path.starts_with('/') && !path.contains("//") && path.split('/').all(is_plain_segment)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_override_is_refused_whatever_sign_joins_its_words() {
        let list = AllowList::parse(&["GET /a".into()]).unwrap().unwrap();
        let allows = |name| list.allows(&Request::get("/a").header(name, "b").body(()).unwrap());
        assert!(allows("x.request.id"));
        for name in ["x.original.url", "x-rewrite~url", "x.http.method.override"] {
            assert!(!allows(name), "{name}");
        }
    }
}

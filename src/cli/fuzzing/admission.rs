//! What an upstream makes of a request that the allow list or the guard has let in.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::slice;
use std::sync::LazyLock;

use hyper::Request;
use percent_encoding::percent_decode_str;

use super::headers::{cgi_name, values};
use crate::cli::routes::file::RouteFile;
use crate::net::options::Options;
use crate::proxy::egress::headers::upgrade_protocol;
use crate::proxy::ingress::allow_list::AllowList;
use crate::proxy::ingress::guard::Guard;
use crate::proxy::spec::RouteSpec;

/// A list passes what one of its rules passes, and that is what the rule says.
pub(super) fn check_allow_list(rules: &[String], request: &Request<()>) {
    let Ok(list) = AllowList::parse(rules) else { return };
    let mut is_allowed = false;
    for rule in rules {
        let alone = AllowList::parse(slice::from_ref(rule)).expect("it was valid in the list");
        if alone.expect("one rule is a list").allows(request) {
            check_rule(rule, request);
            is_allowed = true;
        }
    }
    assert_eq!(list.expect("there are rules").allows(request), is_allowed);
}

/// What passes is for this machine, and another site reaches only the UI's pages.
pub(super) fn check_guard(request: &Request<()>) {
    if GUARD.rejection(request).is_some() {
        return;
    }
    let hosts = values(request.headers(), "host");
    let target = request.uri().authority().map(|authority| authority.as_str().as_bytes());
    for authority in hosts.iter().copied().chain(target) {
        assert!(!is_foreign(authority), "the host {} passes", authority.escape_ascii());
    }
    let origins = values(request.headers(), "origin");
    for origin in &origins {
        let is_own = origin.strip_prefix(b"http://").is_some_and(|host| hosts.contains(&host));
        assert!(is_own || origin.eq_ignore_ascii_case(b"https://ui.example"));
    }
    let site = request.headers().get("sec-fetch-site");
    if origins.is_empty() && site.is_some_and(|site| site == "cross-site" || site == "same-site") {
        assert_eq!(request.method(), "GET");
        let reached = clean(request.uri().path());
        assert!(reached.first().is_none_or(|top| top == b"ui"), "{} passes", request.uri());
    }
}

fn check_rule(rule: &str, request: &Request<()>) {
    let (method, target) = rule.trim().split_once(char::is_whitespace).expect("it has two words");
    assert!(method.eq_ignore_ascii_case(request.method().as_str()));
    let mut parts = target.trim().splitn(2, '?');
    let path = parts.next().unwrap_or_default();
    let reached = clean(request.uri().path());
    match path.strip_suffix("/*") {
        Some(prefix) => assert!(reached.starts_with(&clean(prefix)), "{} passes", request.uri()),
        None => assert_eq!(reached, clean(path)),
    }
    let query = parts.next().unwrap_or_default();
    if query != "*" {
        check_query(query, request.uri().query().unwrap_or_default());
    }
    assert_eq!(upgrade_protocol(request.headers()), None);
    for name in request.headers().keys() {
        assert!(!OVERRIDES.contains(&cgi_name(name).as_str()), "{name} passes");
    }
}

/// Each parameter is in the rule, and none is missing whose value the rule fixes.
fn check_query(rule: &str, query: &str) {
    let listed = parameters(rule);
    let given = parameters(query);
    for (name, value) in &given {
        let covers = |rule: &Parameter| rule.0 == *name && (rule.1 == b"*" || rule.1 == *value);
        assert!(listed.iter().any(covers), "?{query} passes");
    }
    for parameter in &listed {
        assert!(parameter.1.ends_with(b"*") || given.contains(parameter), "?{query} passes");
    }
}

type Parameter = (Vec<u8>, Vec<u8>);

/// As Go read a query until 1.17, when a semicolon stopped being a separator.
fn parameters(query: &str) -> Vec<Parameter> {
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).collect::<Vec<u8>>();
    let mut all = Vec::new();
    for parameter in query.split(['&', ';']).filter(|parameter| !parameter.is_empty()) {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        // Only the star that ends a rule's parameter stands for any value.
        match parameter.strip_suffix("=*") {
            Some(_) => all.push((decode(name), b"*".into())),
            None => all.push((decode(name), decode(value))),
        }
    }
    all
}

/// The segments that a Go server routes by: it decodes a path, and then resolves its dots.
fn clean(path: &str) -> Vec<Vec<u8>> {
    let decoded: Vec<u8> = percent_decode_str(path).collect();
    let mut segments = Vec::new();
    for segment in decoded.split(|byte| *byte == b'/') {
        match segment {
            b"" | b"." => {}
            b".." => drop(segments.pop()),
            name => segments.push(name.to_vec()),
        }
    }
    segments
}

/// Whether it names another machine, or has a name that a site could point at this one.
fn is_foreign(authority: &[u8]) -> bool {
    let text = String::from_utf8_lossy(authority).to_ascii_lowercase();
    let host = match text.strip_prefix('[') {
        Some(rest) => rest.split(']').next(),
        None => text.split(':').next(),
    };
    let host = host.unwrap_or_default();
    match host.parse::<IpAddr>() {
        Ok(address) => !address.is_loopback(),
        // No DNS name of a site lacks a dot, or has a colon or a bracket.
        Err(_) => host.contains('.') && !host.contains([':', '[', ']']) && host != "proxy.example",
    }
}

static GUARD: LazyLock<Guard> = LazyLock::new(|| {
    let text = r#"
        [[route]]
        listen = "127.0.0.1:8500"
        to = "https://127.0.0.1:8501"
        allow_host = "proxy.example"
        allow_origin = "https://ui.example"
    "#;
    let file = RouteFile::parse(text.as_bytes(), Path::new("routes.toml")).expect("it parses");
    let spec = RouteSpec::of(&file.routes[0], &Options::new()).expect("the route is valid");
    Guard::new(&spec, Ipv4Addr::LOCALHOST.into())
});

/// Frameworks take the method or the path from these.
const OVERRIDES: [&str; 5] = [
    "X_HTTP_METHOD",
    "X_HTTP_METHOD_OVERRIDE",
    "X_METHOD_OVERRIDE",
    "X_ORIGINAL_URL",
    "X_REWRITE_URL",
];

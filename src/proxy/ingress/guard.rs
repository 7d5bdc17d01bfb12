//! Keeps web pages out of a TCP route. A browser on this machine reaches loopback for any site,
//! directly or under a name that the site has pointed at 127.0.0.1.

use std::net::IpAddr;

use hyper::header::{HOST, ORIGIN};
use hyper::{Method, Request};
use percent_encoding::percent_decode_str;

use crate::proxy::spec::RouteSpec;

pub(crate) struct Guard {
    listening_on: IpAddr,
    hosts: Vec<String>,
    origins: Vec<String>,
}

impl Guard {
    pub(crate) fn new(spec: &RouteSpec, listening_on: IpAddr) -> Self {
        let hosts = spec.config.hosts.clone();
        let origins = spec.config.origins.clone();
        Self { listening_on, hosts, origins }
    }

    /// Why the request is refused, if it is.
    pub(crate) fn rejection<B>(&self, request: &Request<B>) -> Option<&'static str> {
        let texts = |name| {
            request.headers().get_all(name).iter().map(|value| value.to_str().unwrap_or("?"))
        };
        let target = request.uri().authority().map(|authority| authority.as_str());
        if !texts(HOST).chain(target).all(|host| self.is_ours(host)) {
            return Some(
                "the Host of this request is not this proxy's. Fix: use localhost, or list it in `allow_host`",
            );
        }
        let listed = |origin: &str| {
            self.origins
                .iter()
                .any(|allowed| allowed.trim_end_matches('/').eq_ignore_ascii_case(origin))
        };
        // A page that the upstream served through this proxy, such as Consul's UI.
        let own_page =
            |origin: &str| texts(HOST).any(|host| origin.strip_prefix("http://") == Some(host));
        if request.headers().contains_key(ORIGIN) {
            let is_foreign = !texts(ORIGIN).all(|origin| listed(origin) || own_page(origin));
            return is_foreign.then_some(
                "this request comes from a web page of another Origin. Fix: list it in `allow_origin`",
            );
        }
        // Images and scripts are fetched without an Origin, and so are links followed.
        let site = request.headers().get("sec-fetch-site");
        let is_foreign = site.is_some_and(|site| site != "same-origin" && site != "none");
        (is_foreign && !opens_the_ui(request)).then_some(
            "another site may link to /ui/, but to nothing else here. Fix: type this address into the browser",
        )
    }

    fn is_ours(&self, authority: &str) -> bool {
        let host = match authority.rsplit_once(':') {
            Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => host,
            _ => authority,
        };
        // No site can point an IP address elsewhere, so on a wildcard listener each is its own.
        let own_ip = |ip: IpAddr| {
            ip.is_loopback() || ip == self.listening_on || self.listening_on.is_unspecified()
        };
        host.is_empty()
            || host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse().is_ok_and(own_ip)
            || self.hosts.iter().any(|allowed| {
                allowed.eq_ignore_ascii_case(host) || allowed.eq_ignore_ascii_case(authority)
            })
    }
}

/// A link to the UI, or the return from a sign-in. Only pages pass, since Vault's API has GETs that
/// make credentials.
fn opens_the_ui<B>(request: &Request<B>) -> bool {
    let headers = request.headers();
    let path = request.uri().path();
    request.method() == Method::GET
        && headers.get("sec-fetch-mode").is_some_and(|mode| mode == "navigate")
        && headers.get("sec-fetch-dest").is_none_or(|place| place == "document")
        && (path == "/" || path == "/ui" || path.starts_with("/ui/"))
        && stays_below(path)
}

/// Nomad's pages have escaped slashes in their paths, so only a way up is refused.
fn stays_below(path: &str) -> bool {
    !percent_decode_str(path).decode_utf8_lossy().contains("..")
}

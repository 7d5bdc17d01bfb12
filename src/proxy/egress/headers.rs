//! Which headers pass a route, and which it sets.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Request;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};

use crate::identity::certificate::Certificate;

/// The verified client of an inbound route.
#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) certificate: Certificate,
    pub(crate) address: IpAddr,
}

/// Makes a request fit for the next hop. With a `peer`, it has come in through an inbound route.
pub(crate) fn prepare_request<B>(request: &mut Request<B>, peer: Option<&Peer>) {
    // A user and a password may come before an `@`, and have no place in `Host`.
    let authority = request.uri().authority();
    let authority = authority.and_then(|it| it.as_str().rsplit('@').next()?.parse().ok());
    // The upstream is never taken from the request, be it from Host or from an absolute target.
    if request.uri().authority().is_some() {
        *request.uri_mut() =
            request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
    }
    let headers = request.headers_mut();
    let host = authority.or_else(|| headers.get(header::HOST).cloned());
    let takes_trailers = lists(headers, header::TE, "trailers");
    let chunked = headers.contains_key(header::TRANSFER_ENCODING);
    remove_hop_by_hop(headers);
    // Without this, hyper takes a GET of unknown length to have no body, and drops it.
    if chunked {
        headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    // Last, or a client could have ours removed by naming it in `Connection`.
    if let Some(peer) = peer {
        headers.extend(host.map(|host| (header::HOST, host)));
        join_cookies(headers);
        name_client(headers, peer);
    }
}

/// By RFC 9440 and RFC 7239, and as is the custom. A backend believes these from loopback, so
/// nothing that it might take for them passes from the client.
fn name_client(headers: &mut HeaderMap, client: &Peer) {
    let is_forged = |name: &&HeaderName| ABOUT_THE_CLIENT.contains(&with_hyphens(name).as_str());
    while let Some(name) = headers.keys().find(is_forged).cloned() {
        headers.remove(name);
    }
    // hyper passes on only the trailers that are declared here.
    headers.remove(header::TRAILER);
    let node = match client.address {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => format!("\"[{address}]\""),
    };
    for (name, value) in [
        ("client-cert", format!(":{}:", BASE64_STANDARD.encode(client.certificate.der()))),
        ("forwarded", format!("for={node};proto=https")),
        ("x-forwarded-for", client.address.to_string()),
        ("x-forwarded-proto", "https".into()),
    ] {
        headers.extend(value.parse().ok().map(|value| (HeaderName::from_static(name), value)));
    }
}

/// A cache beyond us never sees `Client-Cert`, so it could give one client's reply to another
/// (RFC 9440, section 2.4).
pub(super) fn forbid_caching_by_client(headers: &mut HeaderMap) {
    if lists(headers, header::VARY, "client-cert") {
        headers.insert(header::VARY, HeaderValue::from_static("*"));
    }
}

/// The name that a server may take this one for. On the way to a CGI variable, some make an
/// underscore of a dot or of any other sign, just as of a hyphen.
pub(crate) fn with_hyphens(name: &HeaderName) -> String {
    name.as_str().replace(|sign: char| !sign.is_ascii_alphanumeric(), "-")
}

/// HTTP/2 may split them, and HTTP/1.1 may not.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}

fn lists(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|listed| listed.eq_ignore_ascii_case(token.as_bytes()))
}

/// As bytes, so that an item which is not ASCII hides none of the others.
fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|list| list.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
}

/// Cleartext HTTP/2 is not passed on: its requests would bypass the guard and keep a certificate.
pub(crate) fn upgrade_protocol(headers: &HeaderMap) -> Option<HeaderValue> {
    let protocol = headers.get(header::UPGRADE)?;
    let asked = lists(headers, header::CONNECTION, "upgrade");
    (asked && !lists(headers, header::UPGRADE, "h2c")).then(|| protocol.clone())
}

pub(super) fn ask_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
}

/// Also removes `Host`, which the client sets for its upstream, and `Expect`, which is answered here.
pub(crate) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    // A body that is sent in chunks must not also claim a length.
    if headers.contains_key(header::TRANSFER_ENCODING) || headers.contains_key(header::TRAILER) {
        headers.remove(header::CONTENT_LENGTH);
    }
    let listed: Vec<HeaderName> = tokens(headers, header::CONNECTION)
        .filter(|token| {
            !["close", "keep-alive"]
                .iter()
                .any(|usual| token.eq_ignore_ascii_case(usual.as_bytes()))
        })
        .filter_map(|token| HeaderName::from_bytes(token).ok())
        .collect();
    for name in listed {
        headers.remove(name);
    }
    while let Some(name) = headers.keys().find(|name| is_hop_by_hop(name)).cloned() {
        headers.remove(name);
    }
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "host"
            | "keep-alive"
            | "transfer-encoding"
            | "te"
            | "upgrade"
            | "expect"
            | "proxy-connection"
            | "proxy-authenticate"
            | "proxy-authorization"
    )
}

const ABOUT_THE_CLIENT: [&str; 14] = [
    "client-cert",
    "client-cert-chain",
    "forwarded",
    "true-client-ip",
    "x-client-ip",
    "x-forwarded-client-cert",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-port",
    "x-forwarded-proto",
    "x-forwarded-protocol",
    "x-forwarded-scheme",
    "x-forwarded-ssl",
    "x-real-ip",
];

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(lines: &[(&'static str, &[u8])]) -> HeaderMap {
        let mut headers = HeaderMap::new();
        for (name, value) in lines {
            headers.append(*name, HeaderValue::from_bytes(value).unwrap());
        }
        headers
    }

    #[test]
    fn a_byte_beyond_ascii_hides_no_name_in_connection() {
        let mut headers = headers(&[("connection", b"x-hop, \xff"), ("x-hop", b"1"), ("a", b"2")]);
        remove_hop_by_hop(&mut headers);
        assert_eq!(headers.keys().collect::<Vec<_>>(), ["a"]);
    }

    #[test]
    fn a_byte_beyond_ascii_hides_no_upgrade_to_cleartext_http2() {
        let asking = |protocol| headers(&[("connection", b"upgrade"), ("upgrade", protocol)]);
        assert_eq!(upgrade_protocol(&asking(b"websocket")).unwrap(), "websocket");
        assert_eq!(upgrade_protocol(&asking(b"h2c, \xff")), None);
    }

    #[cfg(feature = "testing")]
    #[test]
    fn a_header_about_the_client_is_removed_whatever_sign_joins_its_words() {
        use crate::testing::{Authority, Leaf};

        let certificate = Authority::new("test").issue(Leaf::client()).certificate().clone();
        let peer = Peer { certificate, address: [127, 0, 0, 1].into() };
        for name in ["client.cert", "x.real.ip", "x-forwarded~for", "x_forwarded+host"] {
            let mut request = Request::get("/").header(name, "forged").body(()).unwrap();
            prepare_request(&mut request, Some(&peer));
            assert!(!request.headers().contains_key(name), "{name}");
        }
    }
}

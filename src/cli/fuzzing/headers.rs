//! What the next hop may see of a client's headers.

use std::net::Ipv4Addr;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Request;
use hyper::header::{HeaderMap, HeaderName};

use crate::proxy::egress::headers::{Peer, prepare_request, remove_hop_by_hop, upgrade_protocol};
use crate::testing::authority::{Authority, Leaf};

/// No upgrade goes on unasked, and none to cleartext HTTP/2.
pub(super) fn check_upgrade(headers: &HeaderMap) {
    if let Some(protocol) = upgrade_protocol(headers) {
        assert!(lists(&values(headers, "connection"), "upgrade"));
        assert!(!lists(&[protocol.as_bytes()], "h2c"), "an upgrade to {protocol:?} goes on");
    }
}

/// What is for this hop stays here, and the rest passes unchanged.
pub(super) fn check_outbound(sent: &Request<()>) {
    let passed = prepare(sent, None);
    check_hop(sent.headers(), &passed, &["te", "transfer-encoding"]);
}

/// The same holds for a response, to which the proxy adds nothing.
pub(super) fn check_response(sent: &HeaderMap) {
    let mut passed = sent.clone();
    remove_hop_by_hop(&mut passed);
    check_hop(sent, &passed, &[]);
}

/// All that a backend learns of who the client is comes from the proxy.
pub(super) fn check_inbound(sent: &Request<()>) {
    let passed = prepare(sent, Some(&PEER));
    let certificate = format!(":{}:", BASE64_STANDARD.encode(PEER.certificate.der()));
    let ours = [
        ("client-cert", certificate.as_str()),
        ("forwarded", "for=192.0.2.7;proto=https"),
        ("x-forwarded-for", "192.0.2.7"),
        ("x-forwarded-proto", "https"),
    ];
    for (name, value) in ours {
        assert_eq!(values(&passed, name), [value.as_bytes()]);
    }
    for name in passed.keys() {
        if ours.iter().any(|(own, _)| name == own) {
            continue;
        }
        assert!(!BELIEVED.contains(&cgi_name(name).as_str()), "a forged {name} passes");
        let is_set_again = ["host", "te", "transfer-encoding"].contains(&name.as_str());
        assert!(is_set_again || !is_for_one_hop(sent.headers(), name), "{name} passes");
    }
    assert!(!passed.contains_key("trailer"), "a trailer could name the client");
    assert!(values(&passed, "host").len() <= 1);
    assert!(values(&passed, "cookie").len() <= 1);
}

/// A name as CGI gives it to a program. Some servers make an underscore of every sign.
pub(super) fn cgi_name(name: &HeaderName) -> String {
    name.as_str().to_ascii_uppercase().replace(|sign: char| !sign.is_ascii_alphanumeric(), "_")
}

pub(super) fn values<'a>(headers: &'a HeaderMap, name: &str) -> Vec<&'a [u8]> {
    headers.get_all(name).iter().map(|value| value.as_bytes()).collect()
}

/// The target that was judged is the one that is sent, and a body has one framing.
fn prepare(sent: &Request<()>, peer: Option<&Peer>) -> HeaderMap {
    let mut passed = sent.clone();
    prepare_request(&mut passed, peer);
    assert_eq!(passed.uri().authority(), None);
    assert_eq!(passed.uri().query(), sent.uri().query());
    assert_eq!(path_of(&passed), path_of(sent));
    let headers = passed.into_parts().0.headers;
    if sent.headers().contains_key("transfer-encoding") {
        assert_eq!(values(&headers, "transfer-encoding"), [b"chunked"]);
        assert!(!headers.contains_key("content-length"));
    } else {
        assert!(!headers.contains_key("transfer-encoding"));
    }
    assert!(headers.get_all("te").iter().all(|value| value == "trailers"));
    headers
}

/// An empty path is sent as a slash.
fn path_of(request: &Request<()>) -> &str {
    match request.uri().path() {
        "" => "/",
        path => path,
    }
}

/// `own` are the headers that the proxy sets for the next hop.
fn check_hop(sent: &HeaderMap, passed: &HeaderMap, own: &[&str]) {
    let is_chunked = sent.contains_key("transfer-encoding") || sent.contains_key("trailer");
    for name in sent.keys().chain(passed.keys()) {
        if own.contains(&name.as_str()) {
            continue;
        }
        if is_for_one_hop(sent, name) || (is_chunked && name == "content-length") {
            assert!(!passed.contains_key(name), "{name} passes");
        } else {
            assert_eq!(values(passed, name.as_str()), values(sent, name.as_str()), "{name}");
        }
    }
}

fn is_for_one_hop(sent: &HeaderMap, name: &HeaderName) -> bool {
    // In `Connection`, "close" is an option and no header's name.
    let is_named = name != "close" && lists(&values(sent, "connection"), name.as_str());
    is_named || FOR_ONE_HOP.contains(&name.as_str())
}

/// Go reads a list as bytes, so an odd item hides none of the others.
fn lists(values: &[&[u8]], item: &str) -> bool {
    let mut items = values.iter().flat_map(|value| value.split(|byte| *byte == b','));
    items.any(|listed| listed.trim_ascii().eq_ignore_ascii_case(item.as_bytes()))
}

static PEER: LazyLock<Peer> = LazyLock::new(|| Peer {
    certificate: Authority::new("fuzzing").issue(Leaf::client()).certificate().clone(),
    address: Ipv4Addr::new(192, 0, 2, 7).into(),
});

const FOR_ONE_HOP: [&str; 10] = [
    "connection",
    "expect",
    "host",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// What the manual promises that a backend may believe.
const BELIEVED: [&str; 8] = [
    "CLIENT_CERT",
    "CLIENT_CERT_CHAIN",
    "FORWARDED",
    "X_FORWARDED_CLIENT_CERT",
    "X_FORWARDED_FOR",
    "X_FORWARDED_HOST",
    "X_FORWARDED_PROTO",
    "X_REAL_IP",
];

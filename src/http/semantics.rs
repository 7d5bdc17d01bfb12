//! What a request or a redirect means for retries.

use hyper::header::LOCATION;
use hyper::{Method, Response, Uri};
use percent_encoding::percent_decode_str;

use crate::net::address::Address;

pub(crate) fn is_read(method: &Method) -> bool {
    matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS) || method == "LIST"
}

/// Whether the status of a reply is itself what was asked for, so that another server's would be
/// the answer to another question.
pub(crate) fn is_health_report(path: &str) -> bool {
    path.contains("/v1/agent/health/service/") || path.ends_with("/v1/sys/health")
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

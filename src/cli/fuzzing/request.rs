//! A request's head, as the proxy's rules get it from hyper.

use hyper::Request;

use super::admission::{check_allow_list, check_guard};
use super::headers::{check_inbound, check_outbound, check_response, check_upgrade};

/// The first line has rules for `--allow-request`, with commas between them. The second has a
/// method and a target, and each further one a header.
pub fn proxy_request(bytes: &[u8]) {
    let mut lines = bytes.split(|byte| *byte == b'\n');
    let rules = String::from_utf8_lossy(lines.next().unwrap_or_default());
    let rules: Vec<String> = rules.split(',').map(Into::into).collect();
    let Some(request) = parse_head(lines) else { return };
    check_allow_list(&rules, &request);
    check_guard(&request);
    check_upgrade(request.headers());
    check_outbound(&request);
    check_inbound(&request);
    check_response(request.headers());
}

fn parse_head<'a>(mut lines: impl Iterator<Item = &'a [u8]>) -> Option<Request<()>> {
    let (method, target) = split_at(b' ', lines.next()?)?;
    let mut request = Request::builder().method(method).uri(target);
    for (name, value) in lines.filter_map(|line| split_at(b':', line)) {
        request = request.header(name, value.trim_ascii());
    }
    request.body(()).ok()
}

fn split_at(separator: u8, line: &[u8]) -> Option<(&[u8], &[u8])> {
    let at = line.iter().position(|byte| *byte == separator)?;
    Some((&line[..at], &line[at + 1..]))
}

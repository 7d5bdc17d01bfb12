//! What a generated gRPC client expects of its transport: a deadline, and a status for each failure.

use std::time::Duration;

use hyper::Response;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::response_body::ResponseBody;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;

pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

/// A `grpc-timeout` is up to eight digits and a unit.
pub(super) fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}

/// The failure as a reply that has only a status, with the code that tonic's `Channel` gives.
///
/// tonic calls any error of a type that it does not know `Unknown`, and this needs none of its types.
pub(super) fn failure_as_reply(
    error: Error,
    is_late: bool,
) -> Result<Response<ResponseBody>, Error> {
    let code = match error.kind() {
        ErrorKind::TimedOut if is_late => CANCELLED,
        ErrorKind::CertificateRefused | ErrorKind::ServerUntrusted => UNAVAILABLE,
        _ if error.is_transient() => UNAVAILABLE,
        _ => return Err(error),
    };
    let message = utf8_percent_encode(&error.to_string(), ESCAPED).to_string();
    let mut reply = Response::new(ResponseBody::empty());
    let headers = reply.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-status", code.into());
    headers.insert("grpc-message", message.try_into().map_err(|_| error)?);
    Ok(reply)
}

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const CANCELLED: u16 = 1;
const UNAVAILABLE: u16 = 14;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_has_digits_and_a_unit() {
        let of = |text| {
            timeout(&HeaderMap::from_iter([(
                "grpc-timeout".parse().unwrap(),
                HeaderValue::from_static(text),
            )]))
        };
        assert_eq!(of("500000u"), Some(Duration::from_millis(500)));
        assert_eq!(of("99999999H"), Some(Duration::from_secs(99_999_999 * 3600)));
        assert_eq!(["", "S", "5", "-1S", "5s"].map(of), [None; 5]);
    }
}

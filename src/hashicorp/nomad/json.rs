//! Nomad's msgpack as JSON. Go sends bytes, times and IP addresses all as strings.

use base64::Engine;
use rmpv::Value;
use serde_json::Value as Json;

use crate::identity::certificate::ip_address;
use crate::util::time::Timestamp;

pub(super) fn to_json(value: Value) -> Json {
    match value {
        Value::Nil => Json::Null,
        Value::Boolean(flag) => flag.into(),
        Value::Integer(number) => {
            number.as_u64().map_or_else(|| number.as_i64().into(), Json::from)
        }
        Value::F32(number) => number.into(),
        Value::F64(number) => number.into(),
        Value::String(text) => text_of(text.into_bytes()).into(),
        Value::Binary(bytes) | Value::Ext(_, bytes) => text_of(bytes).into(),
        Value::Array(items) => items.into_iter().map(to_json).collect(),
        Value::Map(fields) => Json::Object(fields.into_iter().map(field).collect()),
    }
}

fn field((name, value): (Value, Value)) -> (String, Json) {
    let name = name.as_str().map_or_else(|| name.to_string(), str::to_owned);
    // The same name is used for addresses that are text already.
    let raw = value.as_slice().filter(|bytes| {
        name == "Addr" && (bytes.len() == 4 || !bytes.iter().all(u8::is_ascii_graphic))
    });
    let address = raw.and_then(ip_address).map(|address| address.to_canonical().to_string().into());
    (name, address.unwrap_or_else(|| to_json(value)))
}

fn text_of(bytes: Vec<u8>) -> String {
    go_time(&bytes).map(|time| time.to_string()).unwrap_or_else(|| {
        String::from_utf8(bytes)
            .unwrap_or_else(|raw| base64::engine::general_purpose::STANDARD.encode(raw.as_bytes()))
    })
}

/// Go's binary `time.Time`: a version, seconds since the year 1, nanoseconds and a zone.
fn go_time(bytes: &[u8]) -> Option<Timestamp> {
    let (([1, rest @ ..], 15) | ([2, rest @ ..], 16)) = (bytes, bytes.len()) else { return None };
    let seconds = i64::from_be_bytes(*rest.first_chunk()?);
    (0..1 << 39).contains(&seconds).then(|| Timestamp::from_unix(seconds + Timestamp::MIN.unix()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn raw_strings_become_readable() {
        let wire = b"\x83\xa1T\xaf\x01\x00\x00\x00\x0e\xe2\xbf\xf2\xdb\x06\xf0\xc3\x20\xff\xff\xa4Addr\xa4\xc0\xa8\x00\x01\xa1H\xa2\xff\xfe";
        let json = to_json(rmp_serde::from_slice(wire).unwrap());
        assert_eq!(
            json,
            serde_json::json!({"T": "2026-12-25T05:15:07Z", "Addr": "192.168.0.1", "H": "//4="})
        );
    }
}

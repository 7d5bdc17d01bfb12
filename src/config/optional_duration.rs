//! For serde's `with`, on an optional duration that is not zero.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::values::positive_duration;

pub(crate) fn serialize<S: Serializer>(span: &Option<Duration>, out: S) -> Result<S::Ok, S::Error> {
    span.map(|span| humantime::format_duration(span).to_string()).serialize(out)
}

#[cfg_attr(
    not(feature = "commands"),
    expect(dead_code, reason = "only their files have such keys")
)]
pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Duration>, D::Error> {
    positive_duration(&String::deserialize(input)?).map(Some).map_err(Error::custom)
}

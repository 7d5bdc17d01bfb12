//! Values that flags and the route file spell alike.

use std::time::Duration;

use serde::{Deserialize, Deserializer};

use crate::util::time::parse_duration;

/// Such as `20ms` or `1h30m`. The clock cannot add much more than a hundred years.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let sensible = parse_duration(text).filter(|duration| duration.as_secs() < 100 * 365 * 86_400);
    sensible.ok_or_else(|| "write a duration as 20ms, 4s or 1h, and under a hundred years".into())
}

/// The same, and not zero.
#[cfg_attr(not(feature = "vault-pki"), expect(dead_code, reason = "only its flags"))]
pub(crate) fn positive_duration(text: &str) -> Result<Duration, String> {
    let positive = Some(duration(text)?).filter(|duration| !duration.is_zero());
    positive.ok_or_else(|| "it must be more than zero".into())
}

pub(crate) fn one_or_many<'de, D: Deserializer<'de>, T: From<String>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Form {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Form::deserialize(input)? {
        Form::One(one) => vec![one.into()],
        Form::Many(many) => many.into_iter().map(Into::into).collect(),
    })
}

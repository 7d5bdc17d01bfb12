//! Decoding that survives other server versions: unknown, missing and null fields are all fine.

use std::fmt::Display;

use serde::{Deserialize, Deserializer};

use crate::error::call::Error;
use crate::error::kind::ErrorKind;

/// Defines a reply type. Each field is `"WireName" rust_name: Type`.
macro_rules! record {
    ($($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[$field_meta:meta])* $wire:literal $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Default, PartialEq, serde::Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        $visibility struct $name {$(
            $(#[$field_meta])*
            #[serde(rename = $wire, deserialize_with = "crate::hashicorp::wire::nullable")]
            $visibility $field: $type,
        )*}
    )*};
}

pub(crate) use record;

/// Go writes nil for any empty list, map or pointer.
pub(crate) fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// The error for a reply that does not fit its type. serde quotes the value, which may be secret.
pub(crate) fn undecodable(error: impl Display) -> Error {
    let mut text = error.to_string();
    if text.contains("recursion limit") || text.contains("depth limit") {
        return Error::new(ErrorKind::ReplyTooLarge, "the reply is nested too deeply");
    }
    let end = text.rfind(", expected").unwrap_or(text.len());
    if let Some(start) = text[..end].find(['"', '`']).filter(|_| !text.starts_with("missing field"))
    {
        text.replace_range(start..end, "(not shown)");
    }
    Error::new(
        ErrorKind::InvalidReply,
        format!("the reply does not have the expected form: {text}"),
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_decoding_error_does_not_quote_the_reply() {
        let error =
            super::undecodable(serde_json::from_str::<u8>(r#""hunter2, expected x""#).unwrap_err())
                .to_string();
        assert!(error.contains("expected u8") && !error.contains("hunter2"), "{error}");
    }
}

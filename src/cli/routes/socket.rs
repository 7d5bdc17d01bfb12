//! Modes, users and groups, as they are written.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

/// A value that is checked as it is read, so that a mistake has its line, and kept as written.
#[derive(Clone, PartialEq, Serialize)]
#[serde(transparent, bound = "")]
pub(crate) struct Checked<T> {
    text: String,
    #[serde(skip)]
    pub(crate) value: T,
}

pub(crate) trait Parse: Sized {
    /// Whether TOML may give it as a bare number.
    const NUMERIC: bool = false;

    fn parse(text: &str) -> Result<Self, String>;
}

impl<T: Parse> std::str::FromStr for Checked<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { text: text.into(), value: T::parse(text)? })
    }
}

impl<'de, T: Parse> Deserialize<'de> for Checked<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text.parse(),
            toml::Value::Integer(number) if T::NUMERIC => number.to_string().parse(),
            _ if T::NUMERIC => Err("expected a string in quotes".into()),
            _ => Err("expected a string in quotes, or for a mode a number such as 0o640".into()),
        }
        .map_err(D::Error::custom)
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct Mode(pub(crate) u32);
#[derive(Clone, PartialEq)]
pub(crate) struct User(pub(crate) u32);
#[derive(Clone, PartialEq)]
pub(crate) enum AllowedUser {
    Any,
    Id(u32),
}
#[derive(Clone, PartialEq)]
pub(crate) struct Group(pub(crate) u32);

impl Parse for Mode {
    fn parse(text: &str) -> Result<Self, String> {
        u32::from_str_radix(text.strip_prefix("0o").unwrap_or(text), 8)
            .ok()
            .filter(|mode| *mode <= 0o777)
            .map(Self)
            .ok_or("a mode is octal, such as 0660".into())
    }
}

impl Parse for User {
    const NUMERIC: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let by_name = || Some(nix::unistd::User::from_name(text).ok()??.uid.as_raw());
        text.parse().ok().or_else(by_name).map(Self).ok_or("there is no such user".into())
    }
}

impl Parse for AllowedUser {
    const NUMERIC: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        Ok(if text == "any" { Self::Any } else { Self::Id(User::parse(text)?.0) })
    }
}

impl Parse for Group {
    const NUMERIC: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let by_name = || Some(nix::unistd::Group::from_name(text).ok()??.gid.as_raw());
        text.parse().ok().or_else(by_name).map(Self).ok_or("there is no such group".into())
    }
}

//! The form that the route file and the file of `renew` share: an optional `metrics`, and a list of
//! tables whose keys belong to several structs.

use std::path::Path;

use serde::Deserializer;
use serde::de::{DeserializeOwned, Visitor};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::Source;
use toml_parser::lexer::TokenKind;

use crate::cli::host::variables::expand;
use crate::error::call::Error;
use crate::error::redact::redact_value;
use crate::refresh::read::{MAX_CONFIG_BYTES, too_large};
use crate::util::encoding::to_utf8;

/// Has `read` take each `[[kind]]`, and returns the address of the metrics. A mistake names its line.
pub(crate) fn read_tables(
    content: &[u8],
    path: &Path,
    kind: &str,
    mut read: impl FnMut(Table<'_>) -> Result<(), Mistake>,
) -> Result<Option<String>, Error> {
    if content.len() as u64 > MAX_CONFIG_BYTES {
        return Err(Error::invalid(too_large(path, MAX_CONFIG_BYTES)));
    }
    let bytes = to_utf8(content);
    let text = String::from_utf8_lossy(&bytes);
    let line_ends: Vec<_> = text.match_indices('\n').map(|(offset, _)| offset).collect();
    let origin =
        |offset| format!("{path:?}, line {}", 1 + line_ends.partition_point(|end| *end < offset));
    let mut read_all = || {
        let TopLevel { metrics, defaults, tables } = top_level(&text, kind)?;
        for table in tables {
            let start = table.span().start;
            let DeValue::Table(mut entries) = table.into_inner() else {
                return Err(Mistake(start, format!("expected [[{kind}]]")));
            };
            for (key, value) in &defaults {
                entries.entry(key.clone()).or_insert(value.clone());
            }
            for (key, value) in entries.iter_mut() {
                fill_in(key.get_ref(), value)?;
                // serde would not tell a mode such as 0o640 from the number 416.
                if let DeValue::Integer(number) = value.get_ref()
                    && number.radix() == 8
                {
                    *value.get_mut() = DeValue::String(format!("0o{}", number.as_str()).into());
                }
            }
            read(Table { entries, start, origin: origin(start) })?;
        }
        Ok(metrics)
    };
    read_all().map_err(|Mistake(offset, problem)| {
        Error::invalid(redact_value(&problem)).within(origin(offset))
    })
}

/// serde's `flatten` would lose the lines and let unknown keys pass, so a table is split by hand.
pub(crate) struct Table<'a> {
    pub(crate) entries: DeTable<'a>,
    start: usize,
    /// The file and the line.
    pub(crate) origin: String,
}

impl Table<'_> {
    pub(crate) fn allow_only(&self, known: &[&str]) -> Result<(), Mistake> {
        match self.entries.keys().find(|key| !known.contains(&key.get_ref().as_ref())) {
            Some(key) if key.get_ref() == "metrics" => {
                Err(Mistake(key.span().start, "`metrics` goes above the first table".into()))
            }
            Some(key) => Err(Mistake(
                key.span().start,
                format!("unknown key `{key}`; the keys are {}", known.join(", ")),
            )),
            None => Ok(()),
        }
    }

    /// Takes out the keys that `T` has.
    pub(crate) fn part<T: DeserializeOwned>(&mut self) -> Result<T, Mistake> {
        let own = keys_of::<T>().iter().filter_map(|key| self.entries.remove_entry(*key));
        let own = Spanned::new(self.start..self.start, own.collect::<DeTable<'_>>());
        Ok(T::deserialize(toml::Deserializer::from(own))?)
    }

    pub(crate) fn mistake(&self, problem: &str) -> Mistake {
        Mistake(self.start, problem.into())
    }
}

/// An offset into the file, and what is wrong there.
pub(crate) struct Mistake(usize, String);

impl From<toml::de::Error> for Mistake {
    fn from(error: toml::de::Error) -> Self {
        Self(error.span().unwrap_or_default().start, error.message().into())
    }
}

/// Replaces the variables in the values that name a host or its files.
fn fill_in(key: &str, value: &mut Spanned<DeValue<'_>>) -> Result<(), Mistake> {
    let start = value.span().start;
    match value.get_mut() {
        DeValue::String(text) if WITH_VARIABLES.contains(&key) => {
            *text = expand(text).map_err(|problem| Mistake(start, problem))?.into();
        }
        DeValue::Array(items) => items.iter_mut().try_for_each(|item| fill_in(key, item))?,
        DeValue::Table(inner) => {
            inner.iter_mut().try_for_each(|(key, value)| fill_in(key.get_ref(), value))?
        }
        _ => {}
    }
    Ok(())
}

struct TopLevel<'a> {
    metrics: Option<String>,
    /// For each table that lacks the key.
    defaults: DeTable<'a>,
    tables: Vec<Spanned<DeValue<'a>>>,
}

fn top_level<'a>(text: &'a str, kind: &str) -> Result<TopLevel<'a>, Mistake> {
    // Two bytes can open a table, which takes a kilobyte once it is parsed.
    let mut openers = Source::new(text).lex().filter(|token| {
        matches!(
            token.kind(),
            TokenKind::Dot | TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket
        )
    });
    if let Some(token) = openers.nth(MAX_TABLES) {
        return Err(Mistake(
            token.span().start(),
            format!("it has over {MAX_TABLES} tables and lists"),
        ));
    }
    let mut metrics = None;
    let mut defaults = DeTable::new();
    let mut tables = Vec::new();
    for (key, value) in DeTable::parse(text)?.into_inner() {
        let is_table = |value: &DeValue<'_>| matches!(value, DeValue::Table(_));
        let holds_tables = match value.get_ref() {
            DeValue::Array(items) => items.iter().any(|item| is_table(item.get_ref())),
            other => is_table(other),
        };
        // A route lends an identity, so each must name its own.
        if kind == "certificate"
            && !holds_tables
            && ![kind, "metrics"].contains(&key.get_ref().as_ref())
        {
            defaults.insert(key, value);
            continue;
        }
        match value.into_inner() {
            DeValue::Array(listed) if key.get_ref() == kind => tables.extend(listed),
            DeValue::String(address) if key.get_ref() == "metrics" => {
                metrics = Some(address.into())
            }
            _ => {
                return Err(Mistake(
                    key.span().start,
                    format!("expected [[{kind}]] or metrics = \"HOST:PORT\", not this `{key}`"),
                ));
            }
        }
    }
    if tables.is_empty() {
        return Err(Mistake(0, format!("there is no [[{kind}]]")));
    }
    Ok(TopLevel { metrics, defaults, tables })
}

/// The keys that serde reads for a struct.
pub(crate) fn keys_of<T: DeserializeOwned>() -> &'static [&'static str] {
    struct Probe<'a>(&'a mut &'static [&'static str]);

    impl<'de> Deserializer<'de> for Probe<'_> {
        type Error = serde::de::value::Error;

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &str,
            keys: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = keys;
            self.deserialize_any(visitor)
        }

        fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
            visitor.visit_unit()
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
        }
    }

    let mut keys = &[][..];
    let _ = T::deserialize(Probe(&mut keys));
    keys
}

/// More than a file of the largest size has if it is valid.
const MAX_TABLES: usize = 40_000;
const WITH_VARIABLES: [&str; 10] = [
    "common_name",
    "alt_name",
    "verify",
    "try_on",
    "turn",
    "cert_name",
    "key_name",
    "ca_name",
    "bundle_name",
    "pkcs12_name",
];

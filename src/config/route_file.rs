//! The route file: TOML with one `[[route]]` table for each route.

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::client_settings::ClientSettings;
use super::route::RouteSettings;
use crate::error::call::Error;
use crate::error::redact::redact_value;
use crate::util::encoding::to_utf8;

/// The routes of a proxy, and the address of its metrics.
#[derive(Clone, Debug, Default)]
pub struct RouteFile {
    pub(crate) metrics: Option<String>,
    pub(crate) routes: Vec<RouteSettings>,
}

impl RouteFile {
    /// Reads the routes in `content`, which is that of the file at `path`. Relative file names
    /// start at that file's directory.
    ///
    /// # Errors
    /// When there is a mistake, or no route. The message names the line.
    pub fn parse(content: &[u8], path: &Path) -> Result<Self, Error> {
        let bytes = to_utf8(content);
        let text = String::from_utf8_lossy(&bytes);
        let origin = |offset: usize| {
            let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
            format!("{path:?}, line {line}")
        };
        let mistake = |Mistake(offset, problem)| {
            Error::invalid(redact_value(&problem)).within(origin(offset))
        };
        let (metrics, tables) = top_level(&text).map_err(mistake)?;
        let mut routes: Vec<RouteSettings> = Vec::new();
        for table in tables {
            let start = table.span().start;
            let mut route = parse_route(table).map_err(mistake)?;
            if routes.iter().any(|other| other.name() == route.name()) {
                return Err(mistake(Mistake(start, "each route needs a `name` of its own".into())));
            }
            // A service's working directory is seldom what one expects.
            for file in route.identity.paths_mut() {
                *file = path.parent().unwrap_or(path).join(&file);
            }
            routes.push(RouteSettings { origin: Some(origin(start)), ..route });
        }
        Ok(Self { metrics, routes })
    }

    /// Where to serve metrics, health and status.
    pub fn metrics(&self) -> Option<&str> {
        self.metrics.as_deref()
    }

    /// The routes.
    pub fn routes(&self) -> &[RouteSettings] {
        &self.routes
    }

    /// The file's text, without its comments.
    ///
    /// # Errors
    /// When a file's name is not UTF-8.
    pub fn to_toml(&self) -> Result<String, Error> {
        let metrics =
            self.metrics().map(|address| format!("metrics = {}\n\n", toml::Value::from(address)));
        Ok(metrics.unwrap_or_default() + &to_toml(&self.routes)?)
    }
}

impl FromIterator<RouteSettings> for RouteFile {
    fn from_iter<I: IntoIterator<Item = RouteSettings>>(routes: I) -> Self {
        Self { metrics: None, routes: routes.into_iter().collect() }
    }
}

pub(super) fn to_toml(routes: &[RouteSettings]) -> Result<String, Error> {
    #[derive(Serialize)]
    struct Table<'a> {
        #[serde(flatten)]
        route: &'a RouteSettings,
        #[serde(flatten)]
        identity: &'a ClientSettings,
    }
    let tables: Vec<_> =
        routes.iter().map(|route| Table { route, identity: &route.identity }).collect();
    toml::to_string(&BTreeMap::from([("route", tables)])).map_err(Error::invalid)
}

/// An offset into the file, and what is wrong there.
struct Mistake(usize, String);

impl From<toml::de::Error> for Mistake {
    fn from(error: toml::de::Error) -> Self {
        Self(error.span().unwrap_or_default().start, error.message().into())
    }
}

/// The address of the metrics, and the table of each route.
fn top_level(text: &str) -> Result<(Option<String>, Vec<Spanned<DeValue<'_>>>), Mistake> {
    let (mut metrics, mut tables) = (None, Vec::new());
    for (key, value) in DeTable::parse(text)?.into_inner() {
        match value.into_inner() {
            DeValue::Array(routes) if key.get_ref() == "route" => tables.extend(routes),
            DeValue::String(address) if key.get_ref() == "metrics" => {
                metrics = Some(address.into())
            }
            _ => {
                return Err(Mistake(
                    key.span().start,
                    format!("expected [[route]] or metrics = \"HOST:PORT\", not this `{key}`"),
                ));
            }
        }
    }
    if tables.is_empty() {
        return Err(Mistake(0, "there is no [[route]]".into()));
    }
    Ok((metrics, tables))
}

/// serde's `flatten` would lose the lines and let unknown keys pass, so the table is split here.
fn parse_route(table: Spanned<DeValue<'_>>) -> Result<RouteSettings, Mistake> {
    let span = table.span();
    let wrong = |problem: &str| Mistake(span.start, problem.into());
    let DeValue::Table(entries) = table.into_inner() else {
        return Err(wrong("expected [[route]]"));
    };
    let (route_keys, identity_keys) = (keys_of::<RouteSettings>(), keys_of::<ClientSettings>());
    let (mut own, mut identity) = (DeTable::new(), DeTable::new());
    for (key, value) in entries {
        if route_keys.contains(&key.get_ref().as_ref()) {
            own.insert(key, value);
        } else if identity_keys.contains(&key.get_ref().as_ref()) {
            identity.insert(key, value);
        } else if key.get_ref() == "metrics" {
            return Err(Mistake(
                key.span().start,
                "`metrics` goes above the first [[route]]".into(),
            ));
        } else {
            let known = [route_keys, identity_keys].concat().join(", ");
            return Err(Mistake(
                key.span().start,
                format!("unknown key `{key}`; a route has {known}"),
            ));
        }
    }
    let reader = |part| toml::Deserializer::from(Spanned::new(span.clone(), part));
    let route = RouteSettings::deserialize(reader(own))?;
    let mut identity = ClientSettings::deserialize(reader(identity))?;
    identity.vault_pki.take_if(|pki| pki.role.is_empty() && pki.common_name.is_empty());
    if identity
        .vault_pki
        .as_ref()
        .is_some_and(|pki| pki.role.is_empty() || pki.common_name.is_empty())
    {
        return Err(wrong("vault_pki needs `role` and `common_name`"));
    }
    if identity.ca.is_some() && identity.ca_pem.is_some() {
        return Err(wrong("a route takes `ca` or `ca_pem`, not both"));
    }
    Ok(route.identity(identity))
}

/// The keys that serde reads for a struct.
fn keys_of<T: DeserializeOwned>() -> &'static [&'static str] {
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

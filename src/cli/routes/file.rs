//! The route file: TOML with one `[[route]]` table for each route.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;

use super::settings::RouteSettings;
use crate::cli::toml_file::{Mistake, Table, keys_of, read_tables};
use crate::config::client_settings::ClientSettings;
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::refresh::read::read_config;

/// The routes of a proxy, and the address of its metrics.
#[derive(Clone, Debug, Default)]
pub(crate) struct RouteFile {
    pub(crate) metrics: Option<String>,
    pub(crate) routes: Vec<RouteSettings>,
}

impl RouteFile {
    /// Blocks.
    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        let file =
            read_config(path).map_err(|finding| LoadError::new("the route file", finding))?;
        Self::parse(&file.bytes, path)
    }

    /// Reads the routes in `content`, which is that of the file at `path`. Relative file names
    /// start at that file's directory.
    ///
    /// # Errors
    /// When there is a mistake, or no route. The message names the line.
    pub(crate) fn parse(content: &[u8], path: &Path) -> Result<Self, Error> {
        let mut routes = Vec::new();
        let mut names = BTreeSet::new();
        let metrics = read_tables(content, path, "route", |mut table| {
            let mut route = parse_route(&mut table)?;
            if !names.insert(route.name().to_owned()) {
                return Err(table.mistake("each route needs a `name` of its own"));
            }
            // A service's working directory is seldom what one expects.
            for file in route.identity.paths_mut() {
                *file = path.parent().unwrap_or(path).join(&file);
            }
            routes.push(RouteSettings { origin: Some(table.origin), ..route });
            Ok(())
        })?;
        Ok(Self { metrics, routes })
    }

    /// Where to serve metrics, health and status.
    pub(crate) fn metrics(&self) -> Option<&str> {
        self.metrics.as_deref()
    }

    /// The file's text, without its comments.
    ///
    /// # Errors
    /// When a file's name is not UTF-8.
    pub(crate) fn to_toml(&self) -> Result<String, Error> {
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
    struct Flat<'a> {
        #[serde(flatten)]
        route: &'a RouteSettings,
        #[serde(flatten)]
        identity: &'a ClientSettings,
    }
    let tables: Vec<_> =
        routes.iter().map(|route| Flat { route, identity: &route.identity }).collect();
    toml::to_string(&BTreeMap::from([("route", tables)])).map_err(Error::invalid)
}

fn parse_route(table: &mut Table<'_>) -> Result<RouteSettings, Mistake> {
    table.allow_only(&[keys_of::<RouteSettings>(), keys_of::<ClientSettings>()].concat())?;
    let (route, mut identity): (RouteSettings, ClientSettings) = (table.part()?, table.part()?);
    identity.vault_pki.take_if(|pki| pki.role.is_empty() && pki.common_name.is_empty());
    if identity
        .vault_pki
        .as_ref()
        .is_some_and(|pki| pki.role.is_empty() || pki.common_name.is_empty())
    {
        return Err(table.mistake("vault_pki needs `role` and `common_name`"));
    }
    if identity.ca.is_some() && identity.ca_pem.is_some() {
        return Err(table.mistake("a route takes `ca` or `ca_pem`, not both"));
    }
    Ok(route.identity(identity))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_with_over_40000_tables_and_lists_is_refused_before_it_is_parsed() {
        let error_with = |count: usize| {
            let text = format!("x = [{}]", "{},".repeat(count - 1));
            RouteFile::parse(text.as_bytes(), Path::new("routes.toml")).unwrap_err().to_string()
        };
        assert!(!error_with(40_000).contains("tables and lists"));
        assert!(error_with(40_001).contains("over 40000 tables and lists"));
    }
}

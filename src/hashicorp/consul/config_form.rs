//! Turns services as Consul's config files write them into the form of its API.

use serde_json::{Map, Value};

use crate::util::encoding::to_utf8;
use crate::util::hcl::{self, Entry, Mistake};

type Object = Map<String, Value>;

/// There is at least one. Messages never quote the file, as checks may carry credentials.
pub(super) fn services_in(content: &[u8]) -> Result<Vec<Object>, String> {
    let bytes = to_utf8(content);
    let text = String::from_utf8_lossy(&bytes);
    let top = if text.trim_start().starts_with(['{', '[']) {
        serde_json::from_str(&text)
            .map_err(|error| format!("the service is not valid JSON: {error}"))?
    } else {
        let entries = hcl::parse(&text).map_err(|Mistake { line, problem }| {
            format!("the service is neither JSON nor HCL: line {line}: {problem}")
        })?;
        from_hcl(entries)
    };
    let Value::Object(top) = top else {
        return Err(r#"put a list of services into {"services": [...]}"#.into());
    };
    let has = |names: &[&str]| top.keys().any(|key| is_among(key, names));
    if !has(WRAPPERS) {
        return Ok(vec![for_api(top)]);
    } else if has(&["check", "checks"]) {
        return Err("a check must be inside its service".into());
    }
    let mut services = Vec::new();
    for item in top
        .into_iter()
        .filter(|(key, _)| is_among(key, WRAPPERS))
        .flat_map(|(_, value)| items(value))
    {
        let Value::Object(service) = item else { return Err("a service must be a block".into()) };
        services.push(for_api(service));
    }
    if services.is_empty() { Err("the list of services is empty".into()) } else { Ok(services) }
}

/// Repeated blocks become a list where the API has one, and are merged elsewhere.
fn from_hcl(entries: Vec<Entry>) -> Value {
    let mut object = Object::new();
    for Entry { key, value, .. } in entries {
        let value = hcl_value(value);
        let is_listed = is_among(&key, LISTS) && (value.is_object() || value.is_array());
        let merged = match (object.remove(&key), value) {
            (earlier, value) if is_listed => {
                earlier.into_iter().chain([value]).flat_map(items).collect()
            }
            (Some(Value::Object(earlier)), Value::Object(later)) => {
                Value::Object(earlier.into_iter().chain(later).collect())
            }
            (_, value) => value,
        };
        object.insert(key, merged);
    }
    object.into()
}

fn hcl_value(value: hcl::Value) -> Value {
    match value {
        hcl::Value::Null => Value::Null,
        hcl::Value::Text(text) => text.into(),
        hcl::Value::Word(word) => serde_json::from_str(&word).unwrap_or(word.into()),
        hcl::Value::List(items) => items.into_iter().map(hcl_value).collect(),
        hcl::Value::Block(entries) => from_hcl(entries),
    }
}

/// The API matches names in any case, but knows only a few with underscores.
fn for_api(object: Object) -> Object {
    let mut out = Object::new();
    for (key, value) in object {
        let key = key.replace('_', "");
        let converted = match (key.to_ascii_lowercase().as_str(), value) {
            ("token", _) => {
                tracing::warn!(
                    "the token in a service's definition is not used, but only the client's own"
                );
                continue;
            }
            ("check", Value::Object(check)) => for_check(check).into(),
            ("check" | "checks", Value::Array(checks)) => {
                let checks = checks.into_iter().map(|it| {
                    if let Value::Object(check) = it { for_check(check).into() } else { it }
                });
                let earlier = out.remove("Checks").into_iter().flat_map(items);
                out.insert("Checks".into(), earlier.chain(checks).collect());
                continue;
            }
            ("meta", Value::Object(mut meta)) => {
                for value in meta.values_mut() {
                    if value.is_number() || value.is_boolean() {
                        *value = value.to_string().into();
                    }
                }
                meta.into()
            }
            ("port", Value::String(port)) => port.parse::<u16>().map_or(port.into(), Value::from),
            // The names inside these are the user's own.
            ("header" | "config" | "arguments" | "taggedaddresses", value) => value,
            (_, value) => nested(value),
        };
        out.insert(key, converted);
    }
    out
}

fn for_check(check: Object) -> Object {
    let rename = |key: String| if key.eq_ignore_ascii_case("id") { "CheckID".into() } else { key };
    for_api(check).into_iter().map(|(key, value)| (rename(key), value)).collect()
}

fn nested(value: Value) -> Value {
    match value {
        Value::Object(object) => for_api(object).into(),
        Value::Array(items) => items.into_iter().map(nested).collect(),
        other => other,
    }
}

fn items(value: Value) -> Vec<Value> {
    if let Value::Array(items) = value { items } else { vec![value] }
}

fn is_among(key: &str, names: &[&str]) -> bool {
    names.iter().any(|name| key.eq_ignore_ascii_case(name))
}

const WRAPPERS: &[&str] = &["service", "services"];
const LISTS: &[&str] =
    &["service", "services", "check", "checks", "upstreams", "paths", "ports", "envoy_extensions"];

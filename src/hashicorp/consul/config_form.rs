//! Turns services as Consul's config files write them into the form of its API.

use serde_json::{Map, Value};

use crate::util::encoding::to_utf8;
use crate::util::hcl::{self, Entry, Mistake};

type Object = Map<String, Value>;

/// What a file defines, in the form of the API.
pub(super) struct Definitions {
    /// There is at least one.
    pub(super) services: Vec<Object>,
    /// The checks that stand beside the services, each with the ID of the service that it names.
    pub(super) checks: Vec<(String, Object)>,
}

/// A few things mean one thing in a config file, and another in the API.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Config,
    Api,
}

/// Messages never quote the file, as checks may carry credentials.
pub(super) fn definitions_in(content: &[u8]) -> Result<Definitions, String> {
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
    if !top.keys().any(|key| is_among(key, WRAPPERS)) {
        return Ok(Definitions { services: vec![for_api(top, Form::Api)], checks: Vec::new() });
    }
    let mut found = Definitions { services: Vec::new(), checks: Vec::new() };
    for (key, value) in top {
        let is_service = is_among(&key, WRAPPERS);
        if !is_service && !is_among(&key, &["check", "checks"]) {
            continue;
        }
        for item in items(value) {
            let Value::Object(block) = item else {
                return Err("a service or a check must be a block".into());
            };
            if is_service {
                found.services.push(for_api(block, Form::Config));
            } else {
                found.checks.push(outside_check(block)?);
            }
        }
    }
    if found.services.is_empty() { Err("the list of services is empty".into()) } else { Ok(found) }
}

fn outside_check(check: Object) -> Result<(String, Object), String> {
    let text = |names: &[&str]| {
        let (_, value) = check.iter().find(|(key, _)| is_among(key, names))?;
        value.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
    };
    let service = text(&["service_id", "serviceid"])
        .ok_or("a check must be inside its service, or name it with service_id")?;
    let id = text(&["id"])
        .or_else(|| text(&["name"]))
        .ok_or("a check outside its service needs an id or a name")?;
    let mut check = for_check(check, Form::Config);
    check.insert("CheckID".into(), id.into());
    Ok((service, check))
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
fn for_api(object: Object, form: Form) -> Object {
    let mut out = Object::new();
    for (key, value) in object {
        let key = key.replace('_', "");
        let value = if is_among(&key, BLOCKS) { one_block(value) } else { value };
        let converted = match (key.to_ascii_lowercase().as_str(), value) {
            ("token", _) => {
                tracing::warn!(
                    "the token in a service's definition is not used, but only the client's own"
                );
                continue;
            }
            ("check", Value::Object(check)) if form == Form::Api => for_check(check, form).into(),
            (name @ ("check" | "checks"), checks @ (Value::Array(_) | Value::Object(_))) => {
                let mut all = out.remove("Checks").map(items).unwrap_or_default();
                let checks = items(checks).into_iter().map(|item| match item {
                    Value::Object(check) => for_check(check, form).into(),
                    other => other,
                });
                // Checks with no ID are numbered, and a config's `check` comes after its `checks`.
                let at = if form == Form::Config && name == "checks" { 0 } else { all.len() };
                all.splice(at..at, checks);
                out.insert("Checks".into(), all.into());
                continue;
            }
            ("weights", Value::Object(mut weights)) if form == Form::Config => {
                for name in ["passing", "warning"] {
                    if !weights.keys().any(|key| is_among(key, &[name])) {
                        weights.insert(name.into(), 1.into());
                    }
                }
                weights.into()
            }
            ("taggedaddresses", Value::Object(addresses)) => {
                addresses.into_iter().map(|(tag, address)| (tag, one_block(address))).collect()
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
            ("header" | "config" | "arguments", value) => value,
            (_, value) => nested(value, form),
        };
        out.insert(key, converted);
    }
    out
}

fn for_check(check: Object, form: Form) -> Object {
    let rename = |key: String| if key.eq_ignore_ascii_case("id") { "CheckID".into() } else { key };
    let mut fields = for_api(check, form);
    // Inside a service, the API has no such field.
    fields.retain(|key, _| !is_among(key, &["serviceid"]));
    // In a config file this is the default. The API's is 0, which warns at the first failure.
    let critical = fields.iter().find(|(key, _)| is_among(key, &["failuresbeforecritical"]));
    if let Some((_, count)) = critical
        && form == Form::Config
        && !fields.keys().any(|key| is_among(key, &[FAILURES_BEFORE_WARNING]))
    {
        fields.insert(FAILURES_BEFORE_WARNING.into(), count.clone());
    }
    fields.into_iter().map(|(key, value)| (rename(key), value)).collect()
}

/// Takes out what [`for_check`] has added for Consul 1.11 and later.
pub(super) fn for_old_consul(value: &mut Value) {
    match value {
        Value::Object(object) => {
            object.remove(FAILURES_BEFORE_WARNING);
            object.values_mut().for_each(for_old_consul);
        }
        Value::Array(items) => items.iter_mut().for_each(for_old_consul),
        _ => {}
    }
}

fn nested(value: Value, form: Form) -> Value {
    match value {
        Value::Object(object) => for_api(object, form).into(),
        Value::Array(items) => items.into_iter().map(|item| nested(item, form)).collect(),
        other => other,
    }
}

/// A config may put a list around a block, as JSON that was made from HCL does.
fn one_block(value: Value) -> Value {
    match value {
        Value::Array(blocks) if blocks.iter().all(Value::is_object) => {
            blocks.iter().filter_map(Value::as_object).flat_map(Object::clone).collect()
        }
        other => other,
    }
}

fn items(value: Value) -> Vec<Value> {
    if let Value::Array(items) = value { items } else { vec![value] }
}

fn is_among(key: &str, names: &[&str]) -> bool {
    names.iter().any(|name| key.eq_ignore_ascii_case(name))
}

const FAILURES_BEFORE_WARNING: &str = "FailuresBeforeWarning";
const WRAPPERS: &[&str] = &["service", "services"];
const BLOCKS: &[&str] = &[
    "meta",
    "weights",
    "taggedaddresses",
    "connect",
    "sidecarservice",
    "proxy",
    "config",
    "meshgateway",
    "expose",
    "transparentproxy",
    "accesslogs",
    "locality",
    "header",
];
const LISTS: &[&str] =
    &["service", "services", "check", "checks", "upstreams", "paths", "ports", "envoy_extensions"];

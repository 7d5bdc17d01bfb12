//! Services and checks to register.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::config_form::definitions_in;
use super::types::Check;
use crate::error::call::Error;
use crate::util::time::parse_duration;

/// A service to register, in the form of the agent API. `Debug` shows only its name and ID, as
/// checks may carry credentials.
#[derive(Clone, PartialEq, Eq, Serialize)]
#[serde(transparent)]
#[must_use]
pub struct ServiceDefinition(Map<String, Value>);

impl ServiceDefinition {
    /// A service whose ID is its name.
    pub fn new(name: &str) -> Self {
        Self(Map::new()).field("Name", name)
    }

    /// The services in a file of Consul's own config, in HCL or JSON, or in the JSON of its API.
    ///
    /// # Errors
    /// When there is a mistake, no service, or two with one ID.
    pub fn parse_all(content: &[u8]) -> Result<Vec<Self>, Error> {
        let found = definitions_in(content).map_err(Error::invalid)?;
        let mut all: Vec<Self> = Vec::new();
        for service in found.services.into_iter().map(Self) {
            if service.text("Name").is_none() {
                return Err(Error::invalid(
                    r#"a service needs a "Name", as in {"Name": "web", "Port": 80}"#,
                ));
            } else if all.iter().any(|other| other.is_same_instance(&service)) {
                return Err(Error::invalid(format!(
                    "two services have the ID {:?}",
                    service.service_id()
                )));
            }
            all.push(service);
        }
        for (id, check) in found.checks {
            let Some(service) = all.iter_mut().find(|service| service.service_id() == id) else {
                return Err(Error::invalid(format!(
                    "a check names the service {id:?}, which the file does not define"
                )));
            };
            *service = service.with_fixed_check_ids().check(CheckDefinition(check));
        }
        Ok(all)
    }

    /// An ID that is unique on the node.
    pub fn id(self, id: &str) -> Self {
        self.field("ID", id)
    }

    /// Its address, where that is not the node's.
    pub fn address(self, address: &str) -> Self {
        self.field("Address", address)
    }

    /// Its port.
    pub fn port(self, port: u16) -> Self {
        self.field("Port", port)
    }

    /// Adds a tag.
    pub fn tag(self, tag: &str) -> Self {
        self.append("Tags", tag.into())
    }

    /// Adds a check.
    pub fn check(self, check: CheckDefinition) -> Self {
        self.append("Checks", check.0.into())
    }

    /// Sets any other field of the agent API, such as `Meta` or `Connect`.
    pub fn field(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.0.retain(|known, _| !known.eq_ignore_ascii_case(name));
        self.0.insert(name.into(), value.into());
        self
    }

    pub(super) fn service_name(&self) -> &str {
        self.text("Name").unwrap_or_default()
    }

    pub(super) fn service_id(&self) -> &str {
        self.text("ID").unwrap_or(self.service_name())
    }

    /// Its namespace in Consul Enterprise, if it names one.
    pub(super) fn namespace(&self) -> Option<&str> {
        self.text("Namespace")
    }

    /// Whether registering one replaces the other.
    pub(super) fn is_same_instance(&self, other: &Self) -> bool {
        self.service_id() == other.service_id() && self.namespace() == other.namespace()
    }

    /// The ID and the TTL of each TTL check.
    pub(super) fn ttl_checks(&self) -> Vec<(String, Duration)> {
        let mut found = Vec::new();
        for (id, check) in self.checks() {
            let nanoseconds = check.get("TTL").and_then(Value::as_u64).map(Duration::from_nanos);
            let ttl = check.text("TTL").and_then(parse_duration).or(nanoseconds);
            found.extend(ttl.filter(|ttl| !ttl.is_zero()).map(|ttl| (id, ttl)));
        }
        found
    }

    /// Whether `check` is attached to this service or its sidecar, and is not defined here.
    pub(super) fn lacks(&self, check: &Check) -> bool {
        if check.service_id == self.service_id() {
            return self.checks().iter().all(|(id, _)| *id != check.id);
        }
        self.sidecar().is_some_and(|sidecar| sidecar.lacks(check))
    }

    /// With those of its sidecar.
    pub(super) fn check_ids(&self) -> Vec<String> {
        let mut ids: Vec<_> = self.checks().into_iter().map(|(id, _)| id).collect();
        ids.extend(self.sidecar().iter().flat_map(Self::check_ids));
        ids
    }

    /// The sidecar as the agent completes it, as far as the IDs go.
    fn sidecar(&self) -> Option<Self> {
        let connect = Self(self.get("Connect")?.as_object()?.clone());
        let block = connect.get("SidecarService").or_else(|| connect.get("sidecar_service"))?;
        let id = format!("{}-sidecar-proxy", self.service_id());
        let sidecar = Self(block.as_object()?.clone()).id(&id);
        if sidecar.checks().is_empty() {
            return Some(sidecar.field("Checks", json!([{"Name": "listens"}, {"Name": "alias"}])));
        }
        Some(sidecar)
    }

    /// Each check, with the ID that the agent gives it.
    fn checks(&self) -> Vec<(String, Self)> {
        let single = self.get("Check").and_then(Value::as_object);
        let single = single.filter(|check| !check.values().all(is_unset));
        let listed = self.get("Checks").and_then(Value::as_array).into_iter().flatten();
        let all: Vec<_> = single.into_iter().chain(listed.filter_map(Value::as_object)).collect();
        let mut found = Vec::new();
        for (number, check) in (1..).zip(&all) {
            let check = Self((*check).clone());
            let suffix = if all.len() > 1 { format!(":{number}") } else { String::new() };
            let numbered = format!("service:{}{suffix}", self.service_id());
            found.push((check.text("CheckID").map_or(numbered, Into::into), check));
        }
        found
    }

    /// The same, but a further check does not renumber the present ones.
    fn with_fixed_check_ids(&self) -> Self {
        let checks = self.checks().into_iter().map(|(id, check)| check.field("CheckID", id).0);
        self.clone().field("Check", Value::Null).field("Checks", checks.collect::<Vec<_>>())
    }

    /// Consul matches field names in any case.
    fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str().filter(|text| !text.is_empty())
    }

    fn append(self, name: &str, item: Value) -> Self {
        let mut list = self.get(name).and_then(Value::as_array).cloned().unwrap_or_default();
        list.push(item);
        self.field(name, list)
    }
}

impl fmt::Debug for ServiceDefinition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServiceDefinition")
            .field("name", &self.service_name())
            .field("id", &self.service_id())
            .finish_non_exhaustive()
    }
}

/// A health check to register, alone or as part of a [`ServiceDefinition`].
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct CheckDefinition(Map<String, Value>);

impl CheckDefinition {
    /// Turns critical unless [`update_ttl`](crate::Consul::update_ttl) is called within `ttl`.
    pub fn ttl(id: &str, ttl: Duration) -> Self {
        Self::new(id).field("TTL", go_duration(ttl))
    }

    /// Passes while a GET of `url` gives a 2xx.
    pub fn http(id: &str, url: &str, interval: Duration) -> Self {
        Self::new(id).field("HTTP", url).field("Interval", go_duration(interval))
    }

    /// Passes while `address` accepts connections.
    pub fn tcp(id: &str, address: &str, interval: Duration) -> Self {
        Self::new(id).field("TCP", address).field("Interval", go_duration(interval))
    }

    /// Sets any other field of the agent API, such as `ServiceID` or `Status`.
    pub fn field(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.0.insert(name.into(), value.into());
        self
    }

    fn new(id: &str) -> Self {
        Self(Map::new()).field("CheckID", id).field("Name", id)
    }

    /// Outside a service, the ID goes by another name.
    pub(super) fn standalone(&self) -> Value {
        let mut fields = self.0.clone();
        let id = fields.remove("CheckID");
        fields.entry("ID").or_insert(json!(id));
        fields.into()
    }
}

impl fmt::Debug for CheckDefinition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CheckDefinition")
            .field("id", &self.0.get("CheckID"))
            .finish_non_exhaustive()
    }
}

/// The agent ignores a check whose fields all have Go's zero value.
fn is_unset(value: &Value) -> bool {
    value.is_null() || *value == "" || *value == false || *value == 0 || *value == "0s"
}

fn go_duration(duration: Duration) -> String {
    format!("{}ms", duration.as_millis())
}

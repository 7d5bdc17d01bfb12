//! How our tokens are known. Consul stores both forms, so neither may ever change.

use crate::error::call::Error;
use crate::util::crypto::backend::digest::{SHA256, digest};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Mark {
    pub(super) cluster: String,
    pub(super) service: String,
    pub(super) task: String,
}

impl Mark {
    pub(super) fn new(cluster: &str, service: &str, task: &str) -> Result<Self, Error> {
        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        if !(service.starts_with(plain)
            && service.ends_with(plain)
            && service.chars().all(|c| plain(c) || c == '-' || c == '_'))
        {
            let rule = "lower-case letters and digits, with - and _ inside";
            return Err(Error::invalid(format!(
                "Consul allows no identity for the service \"{service}\": use {rule}"
            )));
        }
        if [cluster, service, task].iter().any(|part| !(1..=256).contains(&part.len())) {
            return Err(Error::invalid(
                "a cluster ID, a service and a task each have 1 to 256 bytes",
            ));
        }
        Ok(Self { cluster: cluster.into(), service: service.into(), task: task.into() })
    }

    /// Set only if both fields agree, so that a copied description marks nothing.
    pub(super) fn of_token(accessor: &str, description: &str) -> Option<Self> {
        let [cluster, service, task] =
            serde_json::from_str(description.strip_prefix(PREFIX)?).ok()?;
        Some(Self { cluster, service, task }).filter(|mark| mark.accessor() == accessor)
    }

    pub(super) fn description(&self) -> String {
        format!("{PREFIX}{}", serde_json::json!([self.cluster, self.service, self.task]))
    }

    /// The same for every try, even after a crash, so Consul itself refuses a second token.
    pub(super) fn accessor(&self) -> String {
        uuid(digest(&SHA256, self.description().as_bytes()).as_ref())
    }
}

/// The first 16 of `bytes`, as Consul writes an ID.
pub(super) fn uuid(bytes: &[u8]) -> String {
    let hex = hex::encode(bytes);
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..32]].join("-")
}

const PREFIX: &str = "freshtls service identity v1 ";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let (accessor, description) = (
            "1ddbb2c5-2b09-19b9-dc60-a338097a926c",
            r#"freshtls service identity v1 ["prod","web","alloc/\"a\""]"#,
        );
        let mark = Mark::new("prod", "web", "alloc/\"a\"").unwrap();
        assert_eq!(
            (mark.accessor().as_str(), mark.description().as_str()),
            (accessor, description)
        );
        assert_eq!(Mark::of_token(accessor, description), Some(mark));
        assert_eq!(Mark::of_token("00000000-0000-0000-0000-000000000002", description), None);
    }
}

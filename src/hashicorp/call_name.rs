//! How errors name a call to Consul or Vault. Some paths hold a secret, and a query may.

use hyper::Method;

use crate::error::redact::{WITHHELD, redact_value};

/// Such as `GET /v1/secret/data/app`. `path` has no query.
pub(super) fn call_name(method: &Method, path: &str) -> String {
    format!("{method} {}", shown_path(path))
}

/// `path` without what follows an endpoint that takes a secret, and without any segment that has
/// the form of one.
pub(super) fn shown_path(path: &str) -> String {
    let mut shown = String::new();
    let mut rest = path;
    while let Some((segment, after)) = rest.split_once('/') {
        shown += &redact_value(segment);
        shown.push('/');
        rest = after;
        // Vault's namespaces go before the endpoint, so it may begin anywhere.
        let takes_secret = TAKE_SECRETS.iter().any(|endpoint| shown.ends_with(endpoint));
        if takes_secret && !["", "self"].contains(&rest) {
            return shown + WITHHELD;
        }
    }
    shown + &redact_value(rest)
}

/// A token, an accessor or a lease's ID follows these.
const TAKE_SECRETS: [&str; 18] = [
    // Vault.
    "/auth/token/lookup/",
    "/auth/token/lookup-accessor/",
    "/auth/token/renew/",
    "/auth/token/renew-accessor/",
    "/auth/token/revoke/",
    "/auth/token/revoke-accessor/",
    "/auth/token/revoke-orphan/",
    "/sys/leases/lookup/",
    "/sys/leases/renew/",
    "/sys/leases/revoke/",
    "/sys/leases/revoke-force/",
    "/sys/leases/revoke-prefix/",
    "/sys/renew/",
    "/sys/revoke/",
    // Consul.
    "/v1/acl/token/",
    "/v1/acl/clone/",
    "/v1/acl/destroy/",
    "/v1/acl/info/",
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_without_a_secret_stay_whole() {
        for path in ["/v1/acl/token/self", "/v1/auth/token/lookup-self", "/v1/kv/a/", "/v1/"] {
            assert_eq!(shown_path(path), path);
        }
    }

    #[test]
    fn a_session_id_is_withheld() {
        let path = "/v1/session/renew/8f3c0a52-1d0e-4f6b-9a57-3c2f1b7d9e10";
        assert_eq!(shown_path(path), "/v1/session/renew/[REDACTED]");
    }
}

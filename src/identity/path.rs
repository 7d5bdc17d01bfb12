//! Which certificates of a chain lead to a root. This serves messages and expiry dates, and trust
//! is decided by webpki alone.

use super::certificate::Certificate;
use super::trust::Trust;

/// The longest-lived issuers of `leaf` in `pool`, nearest first, and the first certificate of the
/// CA file that they reach.
pub(crate) fn path_to_root(
    leaf: &Certificate,
    pool: &[Certificate],
    trust: &Trust,
) -> (Vec<Certificate>, Option<Certificate>) {
    let is_anchored =
        |issuer: &Certificate| trust.certificates().any(|root| issuer.is_issued_by(root));
    let mut path: Vec<Certificate> = Vec::new();
    loop {
        let child = path.last().unwrap_or(leaf);
        let roots = trust.certificates().filter(|root| child.is_issued_by(root));
        if let Some(root) = roots.max_by_key(|root| root.not_after()) {
            return (path, Some(root.clone()));
        }
        let unused =
            pool.iter().filter(|issuer| !path.contains(issuer) && child.is_issued_by(issuer));
        match unused.max_by_key(|issuer| (is_anchored(issuer), issuer.not_after())) {
            Some(issuer) => path.push(issuer.clone()),
            None => return (path, None),
        }
    }
}

use std::sync::Arc;

use rustls::NamedGroup;
use rustls::crypto::CryptoProvider;

use crate::util::crypto::tls_backend;

/// That of the features, with P-384 last among the key exchanges.
///
/// rustls offers a key for the first post-quantum group and for the first classical one. X25519's
/// comes free with the hybrid, while P-384's is slow to make, and a server that wants X25519 then
/// needs a second round trip.
#[cfg_attr(
    not(feature = "aws-lc-rs"),
    expect(deprecated, reason = "ring has no post-quantum exchange, but the program chose it")
)]
pub(crate) fn default_provider() -> Arc<CryptoProvider> {
    let mut provider = tls_backend::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() == NamedGroup::secp384r1);
    Arc::new(provider)
}

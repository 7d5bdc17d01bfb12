//! The crypto library that the features choose. The two have the same API, as far as we use it.

#[cfg(feature = "aws-lc-rs")]
pub(crate) use {aws_lc_rs as backend, rustls::crypto::aws_lc_rs as tls_backend};
#[cfg(all(feature = "ring", not(feature = "aws-lc-rs")))]
pub(crate) use {ring as backend, rustls::crypto::ring as tls_backend};

//! Fits the keyloader and the listener to other crates. Each file is one feature.

#[cfg(feature = "axum")]
pub(crate) mod axum;
#[cfg(feature = "reqwest")]
pub mod reqwest;
#[cfg(feature = "server")]
pub(crate) mod serve;
#[cfg(feature = "tonic")]
pub(crate) mod tonic;

//! Fits the keyloader and the listener to other crates. Each file is one feature.

#[cfg(feature = "axum")]
mod axum;
#[cfg(feature = "reqwest")]
pub mod reqwest;
#[cfg(feature = "server")]
mod serve;
#[cfg(feature = "tonic")]
mod tonic;

//! Finds the certificates, keys and revocation lists in bytes, in whatever form they were saved.

#[cfg(feature = "archives")]
pub(crate) mod archive;
pub(crate) mod contents;
pub(crate) mod der;
#[cfg(feature = "encrypted-keys")]
mod encrypted;
pub(crate) mod item;
pub(crate) mod key;
pub(crate) mod password;
pub(crate) mod pem;

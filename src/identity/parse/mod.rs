//! Finds the certificates, keys and revocation lists in bytes, in whatever form they were saved.

pub(crate) mod contents;
pub(crate) mod der;
pub(crate) mod item;
pub(crate) mod key;
pub(crate) mod pem;

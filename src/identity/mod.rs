//! Turns bytes into a validated generation, and publishes it.

pub(crate) mod admission;
pub(crate) mod certificate;
pub(crate) mod chain;
pub(crate) mod crl;
pub(crate) mod expiry;
pub(crate) mod fall_back_keys;
pub(crate) mod generation;
pub(crate) mod key_kind;
pub(crate) mod keyloader;
pub(crate) mod material;
pub(crate) mod name_constraints;
pub(crate) mod parse;
pub(crate) mod path;
pub(crate) mod profile;
pub(crate) mod provider;
mod revocation_list;
pub(crate) mod roots;
pub(crate) mod signer;
pub(crate) mod standing;
pub(crate) mod status;
pub(crate) mod store;
pub(crate) mod traffic;
pub(crate) mod trust;
pub(crate) mod update;
pub(crate) mod validity;
pub(crate) mod verdicts;

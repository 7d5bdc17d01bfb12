//! A secret that rotates: fixed, from a file, or pushed.

pub(crate) mod file;
pub(crate) mod value;

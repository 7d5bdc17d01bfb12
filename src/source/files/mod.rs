//! An identity on disk.

pub(crate) mod builder;
pub(crate) mod ca_directory;
pub(crate) mod crls;
pub(crate) mod followed;
pub(crate) mod paths;

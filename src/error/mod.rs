//! Errors and findings, and what keeps their text safe to show.

pub(crate) mod call;
pub(crate) mod finding;
pub(crate) mod kind;
pub(crate) mod printable;
pub(crate) mod redact;

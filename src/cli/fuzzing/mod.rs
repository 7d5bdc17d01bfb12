//! The bodies of the targets in `fuzz/`, which need private code. Each panics on a broken rule.

mod admission;
mod env_file;
mod formats;
mod headers;
mod request;
mod toml_files;

pub use env_file::env_file;
pub use formats::{address, agent_config, identity, msgpack};
pub use request::proxy_request;
pub use toml_files::{renew_file, route_file};

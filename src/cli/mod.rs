//! Everything that only the command line needs. No other layer names it.

mod args;
mod call;
mod check;
mod commands;
#[cfg(feature = "cli")]
mod demo;
pub(crate) mod entry;
mod flags;
#[cfg(all(fuzzing, feature = "cli"))]
pub mod fuzzing;
mod host;
mod journal;
mod logging;
mod logins;
mod output;
mod process;
mod proxy;
mod register;
mod renew;
mod routes;
mod summary;
mod toml_file;

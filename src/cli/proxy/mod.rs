//! `freshtls proxy`: the supervisor, which keeps the running routes equal to their settings.

pub(crate) mod command;
mod identity;
mod reload;
mod route_task;
mod supervisor;
mod unavailable;

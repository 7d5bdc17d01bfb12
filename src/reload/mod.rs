//! Files, the watcher, the poll timer and SIGHUP: one task that publishes what it reads.

mod builder;
mod crls;
mod deadline;
mod files;
mod follow;
mod identity;
mod read;
mod requests;
mod watcher;

pub use builder::KeyloaderBuilder;
pub(crate) use deadline::ReadDeadline;
pub use files::Files;
pub(crate) use files::Roots;
pub(crate) use follow::{Follower, Following, Target};
pub(crate) use read::{explain, read_file};
pub(crate) use requests::{Reloader, Request, Requests};

//! Files, the watcher, the poll timer and SIGHUP: one task that publishes what it reads.

mod builder;
mod files;
mod follow;
mod read;
mod watcher;

pub use builder::KeyloaderBuilder;
pub use files::Files;
pub(crate) use files::Roots;
pub(crate) use follow::{Follower, Following, Target};
pub(crate) use read::{explain, read_file};

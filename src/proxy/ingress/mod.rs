//! The side of a route that local clients connect to.

pub(crate) mod allow_list;
pub(crate) mod brief;
pub(crate) mod budget;
pub(crate) mod guard;
pub(crate) mod limits;
pub(crate) mod listener;
pub(crate) mod local;
pub(crate) mod local_bodies;
pub(crate) mod local_io;
pub(crate) mod socket_file;
#[cfg(target_os = "linux")]
mod socket_owner;
pub(crate) mod sockets;
pub(crate) mod stream;
pub(crate) mod tls;
pub(crate) mod users;

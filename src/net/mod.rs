//! The connection layer that HTTP and Nomad RPC share: addresses, pools, failover and retries.

mod address;
mod backoff;
mod dial;
mod options;
mod pool;
mod retry;
mod servers;

pub(crate) use address::{Address, Place, Unparsed};
pub(crate) use backoff::Backoff;
pub(crate) use dial::{Cord, connect_tcp};
pub use options::Options;
pub(crate) use pool::{Lease, Opened, Pool, Protocol, Session};
pub(crate) use retry::Call;
pub(crate) use servers::{Finder, Servers};

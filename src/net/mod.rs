//! The connection layer that HTTP and Nomad RPC share: addresses, pools, failover and retries.

mod address;
mod backoff;
mod checkout;
mod connection;
mod dial;
mod failover;
mod host;
mod long_poll;
mod options;
mod pool;
mod protocol;
mod retry;
mod servers;

pub(crate) use address::{Address, Endpoint, Unparsed};
pub(crate) use backoff::Backoff;
pub(crate) use checkout::Checkout;
pub(crate) use dial::{ShutdownHandle, connect_tcp};
pub use options::Options;
pub(crate) use pool::Pool;
pub(crate) use protocol::{Capacity, Opened, Protocol, TlsInfo};
pub(crate) use retry::{Call, Resend};
pub(crate) use servers::{Finder, Servers};

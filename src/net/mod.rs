//! The connection layer that HTTP and Nomad RPC share: addresses, pools, failover and retries.

pub(crate) mod address;
pub(crate) mod connection;
pub(crate) mod dialer;
pub(crate) mod failover;
pub(crate) mod fall_back;
pub(crate) mod handshake;
pub(crate) mod host;
pub(crate) mod long_poll;
pub(crate) mod nodes;
pub(crate) mod options;
pub(crate) mod pace;
pub(crate) mod pool;
pub(crate) mod protocol;
pub(crate) mod retirement;
pub(crate) mod retry;
pub(crate) mod servers;
pub(crate) mod sharing;
pub(crate) mod silence;
#[cfg(target_os = "linux")]
pub(crate) mod sock_diag;
pub(crate) mod startup;
pub(crate) mod tcp;
pub(crate) mod tcp_info;

//! Supervised proxies with an outbound and an inbound route. Their servers never fail, so nothing
//! excuses a failed call: not a change of files or routes, and not what a neighbour does.

mod callers;
mod changes;
mod doomed_server;
mod http1;
mod http2;
mod neighbours;
mod proxy;
mod request;
pub(crate) mod run;
mod server;
mod site;

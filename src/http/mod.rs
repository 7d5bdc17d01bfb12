//! An HTTP/1.1 and HTTP/2 client for any mTLS server.

#[cfg(any(feature = "consul", feature = "vault"))]
pub(crate) mod api;
mod body;
mod client;
mod connection;
#[cfg(any(feature = "consul", feature = "vault"))]
mod request;
mod semantics;

pub use body::ResponseBody;
pub(crate) use body::{Outgoing, Payload};
pub use bytes::Bytes;
pub use client::{Client, ClientBuilder};
pub use hyper::{HeaderMap, Method, Request, Response, StatusCode};
#[cfg(any(feature = "consul", feature = "vault"))]
pub use request::{ApiReply, ApiRequest};

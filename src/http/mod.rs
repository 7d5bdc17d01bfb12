//! An HTTP/1.1 and HTTP/2 client for any mTLS server.

pub(crate) mod client;
pub(crate) mod connection;
pub(crate) mod exchange;
pub(crate) mod failure;
mod grpc;
pub(crate) mod long_poll;
pub(crate) mod request_body;
pub(crate) mod response_body;
pub(crate) mod semantics;
pub(crate) mod sharing;
mod short_reads;
pub(crate) mod window;

#[cfg(any(feature = "consul", feature = "vault"))]
pub use crate::hashicorp::{reply::ApiReply, request::ApiRequest};
pub use bytes::Bytes;
pub use client::{Client, ClientBuilder};
pub use hyper::{HeaderMap, Method, Request, Response, StatusCode};
pub use response_body::ResponseBody;

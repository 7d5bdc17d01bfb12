//! `freshtls proxy`, between raw local clients and upstreams that require a certificate.

mod endings;
mod fall_back;
mod forwarding;
mod guards;
mod isolation;
mod operations;
mod rig;
mod rotation;
mod streams;
mod tunnels;
mod upstreams;
mod wire;

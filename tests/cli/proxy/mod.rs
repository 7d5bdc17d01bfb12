//! `freshtls proxy`, between raw local clients and upstreams that require a certificate.

mod cure;
mod endings;
mod fall_back;
mod forwarding;
mod guards;
mod inbound;
mod isolation;
mod operations;
mod restarts;
mod rig;
mod rotation;
mod route_file;
mod streams;
mod tunnels;
mod upstreams;
mod wire;

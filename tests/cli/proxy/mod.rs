//! `freshtls proxy`, between raw local clients and upstreams that require a certificate.

mod browsers;
mod budget;
mod cure;
mod endings;
mod fall_back;
mod forwarding;
mod guards;
mod inbound;
mod inbound_changes;
mod inbound_limits;
mod inbound_rig;
mod isolation;
mod operations;
mod reloads;
mod restarts;
mod rig;
mod rotation;
mod route_file;
mod sharing;
mod streams;
mod tunnels;
mod upstreams;
mod users;
mod waiting;
mod wire;

//! Tests against real Consul, Vault and Nomad servers. Run them with `scripts/real-server-tests`.
#![cfg(feature = "cli")]
#![allow(clippy::unwrap_used)]

mod against_go;
mod agent_config;
mod backends;
mod check;
mod client_agent;
mod commands;
mod consul_calls;
mod credentials;
mod dashboard;
mod dead_mounts;
mod discovery;
mod drill;
mod errors;
mod event_gaps;
mod fall_back;
mod host_faults;
mod inbound;
mod isolation;
mod local_users;
mod manual;
mod monitoring;
mod named_calls;
mod networks;
mod nomad_calls;
mod nomad_connections;
mod other_clients;
mod proxy;
mod proxy_guards;
mod renew;
mod servers;
mod sharing;
mod support;
mod vault_agent;
mod vault_calls;
mod verdicts;
mod waiting_routes;
mod watches;
mod whole_host;

//! What Consul says during an outage. Vault's Consul engine passes the same words on.

/// The request has reached no server that could act on it.
pub(super) const CONSUL_LEADERLESS: [&str; 4] = [
    "No cluster leader",
    "No known Consul servers",
    "Raft leader not found in server lookup mapping",
    "Remote DC has no server currently reachable",
];

/// A server may have acted on the request.
pub(super) const CONSUL_INTERRUPTED: [&str; 11] = [
    "leadership lost",
    "leadership transfer in progress",
    "not the leader",
    "Not ready to serve",
    "raft is already shutdown",
    "timed out enqueuing operation",
    "rpc error getting client",
    // These three are about the connection between an agent and its server.
    "i/o deadline reached",
    "keepalive timeout",
    "session shutdown",
    // An old Consul, for a moment after its start.
    "currently in legacy mode",
];

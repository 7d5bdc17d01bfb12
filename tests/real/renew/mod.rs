//! What `freshtls renew` guarantees, where that rests on how Vault behaves.

mod alerts;
mod fit;
mod full_disk;
mod leases;
mod logins;
mod own_client;
mod replacing;
mod requests;
pub(crate) mod rig;
mod roles;
mod roots;
mod servers;
mod trust;

//! `freshtls renew`, against stand-ins for Vault and for the process that it serves.

mod access;
mod damage;
mod delivery;
mod fit;
mod inputs;
mod issuing;
mod modes;
mod other_writer;
mod process;
mod reload;
mod rig;
mod stored_format;
mod vault;

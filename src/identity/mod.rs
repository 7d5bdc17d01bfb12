//! Turns bytes into a validated [`Generation`] and publishes it. No I/O; time is passed in.

mod certificate;
mod chain;
mod crl;
mod der;
mod expiry;
mod generation;
mod key;
mod keyloader;
mod material;
mod pem;
mod provider;
mod status;
mod trust;

pub use certificate::Certificate;
pub(crate) use certificate::ip_address;
pub(crate) use chain::certificates_in;
pub(crate) use crl::CrlFile;
pub(crate) use expiry::LATE_FRACTION;
pub(crate) use generation::date_fault;
pub use generation::{Generation, Validity};
pub use keyloader::{Changes, Keyloader, Reload};
pub(crate) use keyloader::{SourceHealth, Store};
pub(crate) use material::{Material, Source};
pub(crate) use provider::default_provider;
pub(crate) use status::OpenConnection;
pub use status::{HandshakeResult, Status};
pub(crate) use trust::Purpose;

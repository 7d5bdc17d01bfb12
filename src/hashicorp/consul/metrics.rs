//! What Consul's client adds to the metrics.

use super::registration::Registration;
use super::service_identity::manager::ServiceIdentities;
use crate::metrics::collector::Collector;

impl Collector {
    /// Adds a Consul registration, under its service's ID.
    pub fn registration(self, registration: &Registration) -> Self {
        self.other("registration", registration.id(), &registration.record)
    }

    /// Adds a manager of service identities, under its cluster's ID.
    pub fn service_identities(self, identities: &ServiceIdentities) -> Self {
        self.other("service_identities", &identities.cluster, &identities.record)
    }
}

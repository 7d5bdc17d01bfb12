//! Connections for calls that could harm the others on a shared one.
//!
//! They are kept in pools of their own, beside the server's shared pool.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Checkout, Pool};
use crate::error::call::Error;
use crate::net::protocol::Protocol;
use crate::net::sharing::Sharing;

impl<P: Protocol> Pool<P> {
    /// A slot on a connection that suits `sharing`. Cancel safe.
    pub(crate) async fn acquire_for(
        self: &Arc<Self>,
        sharing: Sharing,
    ) -> Result<Checkout<P>, Error> {
        if sharing == Sharing::Shared {
            return self.acquire().await;
        }
        // A server that does not multiplex shares nothing, and only a connection can tell.
        if !self.is_multiplexing() {
            let checkout = self.acquire().await?;
            if !checkout.connection.is_multiplexed() {
                return Ok(checkout);
            }
            checkout.finish();
        }
        self.pool_for(sharing).acquire().await
    }

    pub(crate) fn pool_for(self: &Arc<Self>, sharing: Sharing) -> &Arc<Self> {
        let cell = match sharing {
            Sharing::Shared => return self,
            Sharing::Unshared => &self.unshared,
            Sharing::Serial => &self.serial,
        };
        cell.get_or_init(|| {
            let permits = Some(Arc::new(Semaphore::new(MAX_UNSHARED_CALLS)));
            Arc::new(Self { sharing, permits, ..Self::new(self.dialer.clone()) })
        })
    }

    /// Waits until this pool may carry another call. A shared pool always may.
    pub(super) async fn wait_for_permit(&self) -> Result<Option<OwnedSemaphorePermit>, Error> {
        match &self.permits {
            Some(permits) => {
                permits.clone().acquire_owned().await.map(Some).map_err(Error::invalid)
            }
            None => Ok(None),
        }
    }
}

/// Each takes a connection, of which Nomad allows one address 100 and Consul 200.
const MAX_UNSHARED_CALLS: usize = 64;

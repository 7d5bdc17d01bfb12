//! Moves a blocking query off a connection that has been retired.
//!
//! Otherwise each rotation would leave a connection open for up to ten minutes, and servers limit
//! the connections of a host. The old query is dropped only once the new one has settled, so a
//! move that fails costs the caller nothing.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::connection::Trace;
use super::pool::{Checkout, Pool};
use super::protocol::Protocol;
use super::retry::Resend;
use crate::error::call::Error;
use crate::identity::store::Store;

pub(super) struct LongPoll<'a, P: Protocol> {
    pub(super) pool: &'a Arc<Pool<P>>,
    pub(super) store: &'a Store,
    pub(super) first_sent: Instant,
    /// How long the caller asked the server to wait.
    pub(super) wait: Duration,
}

enum Move<T, F> {
    Answered(T),
    Waiting(Pin<Box<F>>, Trace),
    Failed(Error),
}

impl<P: Protocol> LongPoll<'_, P> {
    /// Waits for `query`, which `trace` describes, or for one that replaces it.
    pub(super) async fn follow<T, F: Future<Output = Result<T, Error>>>(
        &self,
        mut query: Pin<Box<F>>,
        trace: &mut Trace,
        attempt: &impl Fn(Checkout<P>, Resend) -> F,
    ) -> Result<T, Error> {
        loop {
            let moved = async {
                trace.retired().await;
                Box::pin(self.send_again(attempt)).await
            };
            let moved = tokio::select! {
                biased;
                outcome = &mut query => return outcome,
                moved = moved => moved,
            };
            match moved {
                Move::Answered(value) => return Ok(value),
                Move::Waiting(next, its_trace) => (query, *trace) = (next, its_trace),
                Move::Failed(error) => {
                    tracing::debug!("a blocking query stays on its old connection: {error}");
                }
            }
        }
    }

    async fn send_again<T, F: Future<Output = Result<T, Error>>>(
        &self,
        attempt: &impl Fn(Checkout<P>, Resend) -> F,
    ) -> Move<T, F> {
        // Spread out, unless rotations come so fast that old connections pile up meanwhile.
        let piled_up = self.store.superseded(self.store.current_number() + MAX_ROTATIONS_BEHIND);
        let _ = timeout(SPREAD.mul_f64(fastrand::f64()), piled_up).await;
        if self.first_sent.elapsed() >= self.wait {
            // Its answer is due.
            return std::future::pending().await;
        }
        let asked = Instant::now();
        let checkout = match self.pool.acquire().await {
            Ok(checkout) => checkout,
            Err(error) => return Move::Failed(error),
        };
        let trace = checkout.trace();
        let mut query = Box::pin(attempt(checkout, Resend::moved(self.first_sent.elapsed())));
        // A refusal takes no longer to come back than the connection took to make.
        match timeout(OVERLAP + asked.elapsed(), &mut query).await {
            Ok(Ok(value)) => Move::Answered(value),
            Ok(Err(error)) => Move::Failed(error),
            Err(_) => Move::Waiting(query, trace),
        }
    }
}

const SPREAD: Duration = Duration::from_millis(3500);
const OVERLAP: Duration = Duration::from_millis(250);
const MAX_ROTATIONS_BEHIND: u64 = 8;

//! The tasks that open a pool's connections.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::{sleep, timeout_at};

use super::{Pool, Reuse};
use crate::error::call::Error;
use crate::net::pace::{Load, TICK};
use crate::net::protocol::{Opened, Protocol};
use crate::net::sharing::Sharing;
use crate::util::sync::lock;

/// One of the dials that the pool's state counts.
pub(super) struct Dial<P: Protocol> {
    pub(super) pool: Arc<Pool<P>>,
    pub(super) ended: bool,
}

impl<P: Protocol> Dial<P> {
    pub(super) async fn run(mut self) {
        let pool = &self.pool;
        let pause = lock(&pool.state).pause;
        if let Some((until, failed_generation)) = pause {
            let _ = timeout_at(until, pool.dialer.store.superseded(failed_generation)).await;
        }
        let generation = pool.dialer.store.current_number();
        let mut opened = self.open().await;
        if opened.as_ref().is_err_and(|error| pool.dialer.may_fall_back_from(error)) {
            opened = self.open().await;
        }
        match opened {
            Ok(opened) => pool.adopt(opened),
            Err(error) => {
                pool.note_failure(generation);
                pool.fail_waiters(&error, generation);
            }
        }
        self.ended = true;
        lock(&pool.state).dials -= 1;
        pool.start_dials();
    }

    async fn open(&self) -> Result<Opened<P>, Error> {
        let dialer = &self.pool.dialer;
        match self.pool.sharing {
            Sharing::Shared | Sharing::Unshared => P::open(dialer).await,
            // Rare, so the usual dial does not carry room for it.
            Sharing::Serial => Box::pin(P::open_serial(dialer)).await,
        }
    }
}

impl<P: Protocol> Drop for Dial<P> {
    /// A client can outlive the runtime that it dialled on. Its waiters then try again.
    fn drop(&mut self) {
        if !self.ended {
            let mut state = lock(&self.pool.state);
            state.dials -= 1;
            state.waiters.clear();
        }
    }
}

/// Dials more, for as long as callers wait for connections that are busy.
pub(super) struct Ticker<P: Protocol>(pub(super) Arc<Pool<P>>);

impl<P: Protocol> Ticker<P> {
    pub(super) async fn run(self) {
        let pool = self.0.clone();
        loop {
            sleep(TICK).await;
            let mut state = lock(&pool.state);
            state.forget_cancelled();
            let waiters = state.waiters.len().saturating_sub(state.dials);
            if waiters == 0 || state.pause.is_some() || state.reuse != Reuse::Serial {
                break;
            }
            let load = Load { live: pool.live.load(Relaxed), dials: state.dials, waiters };
            let more = state.pace.tick(load);
            pool.dial(state, more);
        }
        drop(self);
        // For a caller that came while the ticks were ending.
        pool.start_dials();
    }
}

impl<P: Protocol> Drop for Ticker<P> {
    fn drop(&mut self) {
        lock(&self.0.state).pace.stop_ticking();
    }
}

//! What an accepted HTTP connection has in flight, which hyper does not tell.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::util::sync::lock;

pub(super) struct Activity {
    state: Mutex<State>,
    changed: Notify,
    /// Bytes have come since the last request ended. Over HTTP/1.1 they begin the next one.
    pub(super) has_read: Arc<AtomicBool>,
    pub(super) is_draining: AtomicBool,
}

struct State {
    in_flight: usize,
    last_end: Instant,
    has_had_request: bool,
    is_http2: bool,
}

/// One request, from its head to the end of its response.
pub(super) struct InFlight(pub(super) Arc<Activity>);

impl Activity {
    /// A client may also speak HTTP/2 without having agreed on it, which its first request shows.
    pub(super) fn new(has_read: Arc<AtomicBool>, agreed_on_http2: bool) -> Arc<Self> {
        let state = State {
            in_flight: 0,
            last_end: Instant::now(),
            has_had_request: false,
            is_http2: agreed_on_http2,
        };
        Arc::new(Self {
            state: Mutex::new(state),
            changed: Notify::new(),
            has_read,
            is_draining: AtomicBool::new(false),
        })
    }

    pub(super) fn begin(self: &Arc<Self>, is_http2: bool) -> InFlight {
        let mut state = lock(&self.state);
        state.in_flight += 1;
        state.has_had_request = true;
        state.is_http2 = is_http2;
        drop(state);
        self.changed.notify_waiters();
        InFlight(self.clone())
    }

    pub(super) fn is_http2(&self) -> bool {
        lock(&self.state).is_http2
    }

    pub(super) fn has_had_request(&self) -> bool {
        lock(&self.state).has_had_request
    }

    /// `None` while it is busy.
    pub(super) fn idle_since(&self) -> Option<Instant> {
        let state = lock(&self.state);
        let head_has_begun = !state.is_http2 && self.has_read.load(Relaxed);
        (state.in_flight == 0 && !head_has_begun).then_some(state.last_end)
    }

    /// Waits until it has been idle for `span`, and then for `event`. A request starts that over.
    pub(super) async fn idle_until<F: Future>(&self, span: Duration, event: impl Fn() -> F) {
        loop {
            // Made first, so that no change falls between the look and the wait.
            let changed = self.changed.notified();
            let Some(since) = self.idle_since() else {
                changed.await;
                continue;
            };
            // Requests do not cut this short, so a busy client costs one wake-up in each span.
            sleep_until(since + span).await;
            tokio::select! {
                biased;
                () = changed => {}
                _ = event() => if self.idle_since().is_some() { return },
            }
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.in_flight -= 1;
        state.last_end = Instant::now();
        self.0.has_read.store(false, Relaxed);
        drop(state);
        self.0.changed.notify_waiters();
    }
}

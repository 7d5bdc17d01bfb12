//! The one loop behind everything that keeps itself current.
//!
//! A source says when it is due and what to do then. Files are due by `follow`, and whatever a
//! server issues by `renewal`.

use super::requests::{Outcome, Reload, Request, Requests};

pub(crate) trait Refresh: Send + 'static {
    /// Whether a change also answers those who asked while it was being made.
    const SHARES_CHANGES: bool = false;

    /// Waits for a reason of the source's own. Cancel safe.
    fn due(&mut self) -> impl Future<Output = ()> + Send;

    fn refresh(&mut self, trigger: Trigger) -> impl Future<Output = Outcome> + Send;

    /// The task was dropped while somebody still relied on it, as happens with its runtime.
    fn stopped(&self) {}
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Trigger {
    Due,
    Hangup,
    /// The program has asked, and waits for the outcome.
    Reload,
}

/// Runs until the last reloader is dropped.
pub(crate) fn keep_fresh(source: impl Refresh, requests: Requests) -> impl Future<Output = ()> {
    // Made here, since a runtime can end before it has polled the future once.
    let mut task = Task { source, requests };
    async move {
        let Task { source, requests } = &mut task;
        run(source, requests).await;
    }
}

struct Task<S: Refresh> {
    source: S,
    requests: Requests,
}

impl<S: Refresh> Drop for Task<S> {
    fn drop(&mut self) {
        if self.requests.has_reloaders() {
            self.source.stopped();
        }
    }
}

async fn run<S: Refresh>(source: &mut S, requests: &mut Requests) {
    loop {
        let request = tokio::select! {
            biased;
            request = requests.next() => match request {
                Some(request) => Some(request),
                None => return,
            },
            () = source.due() => None,
        };
        let trigger = match request {
            None => Trigger::Due,
            Some(Request::Hangup) => Trigger::Hangup,
            Some(Request::Reload(_)) => Trigger::Reload,
        };
        let outcome = source.refresh(trigger).await;
        if S::SHARES_CHANGES
            && outcome == Ok(Reload::Changed)
            && let Some(meanwhile) = requests.try_next()
        {
            meanwhile.answer(outcome.clone());
        }
        if let Some(request) = request {
            request.answer(outcome);
        }
    }
}

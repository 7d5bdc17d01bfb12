//! A stream of changes, and the blocking queries that feed it for Consul and Nomad alike.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use tokio::time::{Instant, sleep_until, timeout};

use crate::error::call::Error;
use crate::identity::keyloader::Keyloader;
use crate::util::backoff::Backoff;

/// A value, and the index at which the server held it.
#[cfg(any(feature = "consul", feature = "nomad"))]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Indexed<T> {
    /// What was read.
    pub value: T,
    /// Pass this to a blocking query to wait for the next change.
    pub index: u64,
    /// Consul has left out results that the token may not read. It says so from version 1.11.
    pub is_filtered: bool,
}

/// An endless stream that survives rotations and server restarts.
///
/// An error is an item, not the end: the stream carries on after a pause, which grows to at most
/// 10 s and which a new certificate cuts short. Drop it to stop.
#[must_use = "a watch does nothing until it is polled"]
pub struct Watch<T>(BoxStream<'static, Result<T, Error>>);

impl<T> Watch<T> {
    /// Waits for the next item. Cancel safe.
    pub async fn recv(&mut self) -> Result<T, Error> {
        match self.0.next().await {
            Some(item) => item,
            None => std::future::pending().await,
        }
    }

    /// Each item is one call of `step`, which gets its state back for the next.
    pub(crate) fn from_steps<S, F>(state: S, step: impl Fn(S) -> F + Send + 'static) -> Self
    where
        T: 'static,
        S: Send + 'static,
        F: Future<Output = (Result<T, Error>, S)> + Send + 'static,
    {
        Self(
            stream::unfold(state, move |state| futures_util::FutureExt::map(step(state), Some))
                .boxed(),
        )
    }
}

#[cfg(any(feature = "consul", feature = "nomad"))]
impl<T: Clone + PartialEq + Send + 'static> Watch<Indexed<T>> {
    /// `query` blocks on a non-zero index, and must then make only one attempt.
    pub(crate) fn of_query<F>(keys: &Keyloader, query: impl Fn(u64) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Indexed<T>, Error>> + Send + 'static,
    {
        let pace = WatchPace::new(keys);
        let poller = Poller { query, pace, index: 0, last: None, yielded_at: Instant::now() };
        Self::from_steps(poller, |mut poller| async move {
            let item = poller.next_change().await;
            poller.yielded_at = Instant::now();
            (item, poller)
        })
    }
}

/// Repeats one blocking query.
#[cfg(any(feature = "consul", feature = "nomad"))]
struct Poller<Q, T> {
    query: Q,
    pace: WatchPace,
    index: u64,
    last: Option<T>,
    yielded_at: Instant,
}

#[cfg(any(feature = "consul", feature = "nomad"))]
impl<Q, F, T> Poller<Q, T>
where
    Q: Fn(u64) -> F,
    F: Future<Output = Result<Indexed<T>, Error>>,
    T: Clone + PartialEq,
{
    async fn next_change(&mut self) -> Result<Indexed<T>, Error> {
        // Blocking on an index that a restored server has not reached would hide its changes
        // for the whole wait. So whenever we may have lost sight of it, we read afresh.
        if self.yielded_at.elapsed() > MAX_UNWATCHED {
            self.index = 0;
        }
        loop {
            self.pace.wait().await;
            match (self.query)(self.index).await {
                Ok(read) => {
                    self.pace.succeeded();
                    self.index = if read.index < self.index { 0 } else { read.index.max(1) };
                    if self.last.as_ref() != Some(&read.value) {
                        self.last = Some(read.value.clone());
                        return Ok(read);
                    }
                }
                Err(_) if self.index > 0 => self.index = 0,
                Err(error) => {
                    self.pace.failed();
                    return Err(error);
                }
            }
        }
    }
}

impl<T> Stream for Watch<T> {
    type Item = Result<T, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl<T> fmt::Debug for Watch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}

/// Spaces a watch's requests: two at once and then ten a second, and slower after a failure.
pub(crate) struct WatchPace {
    keys: Keyloader,
    backoff: Backoff,
    /// The pause that is owed, and the generation that failed.
    pause: Option<(Duration, u64)>,
    next_free: Instant,
}

impl WatchPace {
    pub(crate) fn new(keys: &Keyloader) -> Self {
        Self {
            keys: keys.clone(),
            backoff: Backoff::patient(),
            pause: None,
            next_free: Instant::now(),
        }
    }

    pub(crate) async fn wait(&mut self) {
        if let Some((pause, generation)) = self.pause.take() {
            let _ = timeout(pause, self.keys.store().superseded(generation)).await;
        }
        let now = Instant::now();
        if self.next_free > now + MIN_GAP {
            sleep_until(self.next_free - MIN_GAP).await;
        }
        self.next_free = self.next_free.max(now) + MIN_GAP;
    }

    pub(crate) fn succeeded(&mut self) {
        self.backoff.reset();
    }

    pub(crate) fn failed(&mut self) {
        self.pause = Some((self.backoff.next_pause(), self.keys.store().current_number()));
    }
}

const MIN_GAP: Duration = Duration::from_millis(100);
#[cfg(any(feature = "consul", feature = "nomad"))]
const MAX_UNWATCHED: Duration = Duration::from_millis(500);
/// The longest that both servers allow.
#[cfg(any(feature = "consul", feature = "nomad"))]
pub(crate) const WATCH_WAIT: Duration = Duration::from_secs(300);

#[cfg(test)]
#[cfg(any(feature = "consul", feature = "nomad"))]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::*;
    use crate::error::kind::ErrorKind;

    #[tokio::test(start_paused = true)]
    async fn follows_the_index_rules() {
        let lost = || Err(Error::new(ErrorKind::ConnectionLost, "lost"));
        let read = |value, index| Ok(Indexed { value, index, is_filtered: false });
        let replies = [
            read('a', 0),
            read('a', 7),
            read('b', 9),
            read('b', 3),
            read('c', 4),
            lost(),
            lost(),
            read('d', 5),
        ];
        let replies = Mutex::new(replies.into_iter());
        let asked = Arc::new(Mutex::new(Vec::new()));
        let record = asked.clone();
        let mut watch = Watch::of_query(&Keyloader::empty("test"), move |index| {
            record.lock().unwrap().push(index);
            std::future::ready(replies.lock().unwrap().next().unwrap())
        });
        let started = Instant::now();
        let mut items = Vec::new();
        for _ in 0..5 {
            items.push(watch.recv().await.map(|read| read.value).ok());
        }
        assert_eq!(items, [Some('a'), Some('b'), Some('c'), None, Some('d')]);
        assert_eq!(*asked.lock().unwrap(), [0, 1, 7, 9, 0, 4, 0, 0]);
        assert!(started.elapsed() >= MIN_GAP * 6, "eight requests, two of them free");
    }
}

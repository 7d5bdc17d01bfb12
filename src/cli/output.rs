//! Output for a command that keeps running, whose reader may have stopped.
//!
//! A thread writes the lines. Those that it falls too far behind on are dropped, and counted.

use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

#[derive(Clone)]
pub(crate) struct LineQueue {
    lines: SyncSender<Vec<u8>>,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    unwritten_bytes: AtomicUsize,
    dropped: AtomicU64,
    failure: OnceLock<io::ErrorKind>,
}

impl LineQueue {
    /// `name` is what the log calls `target`.
    pub(crate) fn start(
        name: &'static str,
        target: impl Write + Send + 'static,
    ) -> io::Result<Self> {
        let (lines, queued) = sync_channel(MAX_LINES);
        let state = Arc::new(State::default());
        let shared = state.clone();
        let thread = std::thread::Builder::new().name(name.into());
        thread.spawn(move || shared.write_out(queued, name, target))?;
        Ok(Self { lines, state })
    }

    /// Returns whether there was room for it.
    pub(crate) fn push(&self, line: Vec<u8>) -> bool {
        let length = line.len();
        let waiting = self.state.unwritten_bytes.fetch_add(length, Relaxed);
        let is_queued = waiting < MAX_BYTES && self.lines.try_send(line).is_ok();
        if !is_queued {
            self.state.unwritten_bytes.fetch_sub(length, Relaxed);
            self.state.dropped.fetch_add(1, Relaxed);
        }
        is_queued
    }

    pub(crate) fn dropped(&self) -> u64 {
        self.state.dropped.load(Relaxed)
    }

    pub(crate) fn is_written(&self) -> bool {
        self.state.unwritten_bytes.load(Relaxed) == 0
    }

    /// Gives the last lines a second to get out. Blocks.
    pub(crate) fn finish(&self) {
        for _ in 0..1000 {
            if self.is_written() {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl State {
    fn write_out(&self, lines: Receiver<Vec<u8>>, name: &str, mut target: impl Write) {
        let mut reported = 0;
        for line in lines {
            let outcome = target.write_all(&line);
            if let Err(error) = &outcome {
                self.dropped.fetch_add(1, Relaxed);
                self.failure.get_or_init(|| error.kind());
            }
            let caught_up = self.unwritten_bytes.fetch_sub(line.len(), Relaxed) == line.len();
            let dropped = self.dropped.load(Relaxed);
            if outcome.is_ok() && caught_up && dropped > reported {
                tracing::warn!(
                    "dropped {} lines, since {name} did not take them",
                    dropped - reported
                );
                reported = dropped;
            }
        }
    }
}

/// The results of a command that repeats.
pub(crate) struct RepeatedOutput {
    queue: LineQueue,
    serves_metrics: bool,
    is_dropping: bool,
}

impl RepeatedOutput {
    pub(crate) fn start(serves_metrics: bool) -> io::Result<Self> {
        let queue = LineQueue::start("stdout", io::stdout())?;
        Ok(Self { queue, serves_metrics, is_dropping: false })
    }

    /// Fails once stdout has, as after `| head`, unless the metrics are a reason to go on.
    pub(crate) fn print(&mut self, line: String) -> io::Result<()> {
        let is_queued = self.queue.push((line + "\n").into());
        if !is_queued && !self.is_dropping {
            tracing::warn!("nobody reads stdout, so lines are dropped until somebody does");
        }
        self.is_dropping = !is_queued;
        self.failure()
    }

    /// Waits for the reader to take what is left, however long that is.
    pub(crate) async fn flush(&self) -> io::Result<()> {
        while !self.queue.is_written() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        self.failure()
    }

    fn failure(&self) -> io::Result<()> {
        match self.queue.state.failure.get() {
            Some(kind) if !self.serves_metrics => Err((*kind).into()),
            Some(_) | None => Ok(()),
        }
    }
}

impl Drop for RepeatedOutput {
    fn drop(&mut self) {
        self.queue.finish();
    }
}

const MAX_LINES: usize = 1024;
const MAX_BYTES: usize = 16 << 20;

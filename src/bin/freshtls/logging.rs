//! Logs on stderr, which may be a pipe that nobody reads.
//!
//! A command that keeps running hands its lines to a thread, and drops them if that falls behind.

use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

pub(crate) fn start(level: Option<Level>, format: LogFormat, keeps_running: bool) {
    // A command that ends at once reports a refusal itself.
    let refusals =
        if keeps_running || level.is_some() { LevelFilter::ERROR } else { LevelFilter::OFF };
    let level = level.unwrap_or(if keeps_running { Level::INFO } else { Level::WARN });
    let spans = if level > Level::INFO { LevelFilter::INFO } else { LevelFilter::OFF };
    let (queue, lines) = sync_channel(MAX_QUEUED_LINES);
    let thread = std::thread::Builder::new().name("log".into());
    let writer = if keeps_running && thread.spawn(|| write_out(lines)).is_ok() {
        BoxMakeWriter::new(move || Queue(queue.clone()))
    } else {
        BoxMakeWriter::new(io::stderr)
    };
    // Other crates' debug logs can show headers, and so tokens.
    let registry = tracing_subscriber::registry().with(
        Targets::new()
            .with_target("freshtls", level)
            .with_target("freshtls::refusals", refusals)
            .with_target("freshtls::calls", spans),
    );
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(writer)
        .with_target(false)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => registry.with(layer).init(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
}

/// Gives the last lines a second to get out.
pub(crate) fn flush() {
    let began = Instant::now();
    while UNWRITTEN.load(Relaxed) > 0 && began.elapsed() < Duration::from_secs(1) {
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[derive(Debug)]
pub(crate) struct DroppedLines;

impl Collector for DroppedLines {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> std::fmt::Result {
        let counter = ConstCounter::new(DROPPED.load(Relaxed));
        let help = "Log lines that were dropped because stderr did not take them.";
        let name = "freshtls_log_lines_dropped";
        counter.encode(encoder.encode_descriptor(name, help, None, counter.metric_type())?)
    }
}

/// Takes a whole line with each write.
struct Queue(SyncSender<Vec<u8>>);

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        UNWRITTEN.fetch_add(1, Relaxed);
        if self.0.try_send(line.to_vec()).is_err() {
            UNWRITTEN.fetch_sub(1, Relaxed);
            DROPPED.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_out(lines: Receiver<Vec<u8>>) {
    let mut reported = 0;
    for line in lines {
        let written = io::stderr().write_all(&line).is_ok();
        if !written {
            DROPPED.fetch_add(1, Relaxed);
        }
        let caught_up = UNWRITTEN.fetch_sub(1, Relaxed) == 1;
        let dropped = DROPPED.load(Relaxed);
        if written && caught_up && dropped > reported {
            tracing::warn!(
                "dropped {} log lines, since stderr did not take them",
                dropped - reported
            );
            reported = dropped;
        }
    }
}

static UNWRITTEN: AtomicUsize = AtomicUsize::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);
const MAX_QUEUED_LINES: usize = 1024;

//! Logs on stderr, which may be a pipe that nobody reads.

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::journal::{self, Prioritised};
use super::output::LineQueue;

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
    let writer = if keeps_running && let Ok(queue) = LineQueue::start("stderr", io::stderr()) {
        let queue = QUEUE.get_or_init(|| queue);
        BoxMakeWriter::new(move || Queued(queue))
    } else {
        BoxMakeWriter::new(io::stderr)
    };
    let is_journal = journal::is_stderr();
    let writer = if is_journal { BoxMakeWriter::new(Prioritised(writer)) } else { writer };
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
    // The journal shows a time of its own, and a person who is watching needs none.
    let needs_time = keeps_running && !is_journal && !io::stderr().is_terminal();
    match format {
        LogFormat::Text if !needs_time => registry.with(layer.without_time()).init(),
        LogFormat::Text => registry.with(layer).init(),
        // Programs read these, so the fields are the same everywhere.
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
}

pub(crate) fn flush() {
    QUEUE.get().inspect(|queue| queue.finish());
}

#[derive(Debug)]
pub(crate) struct DroppedLines;

impl Collector for DroppedLines {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> std::fmt::Result {
        let counter = ConstCounter::new(QUEUE.get().map_or(0, LineQueue::dropped));
        let help = "Log lines that were dropped because stderr did not take them.";
        let name = "freshtls_log_lines_dropped";
        counter.encode(encoder.encode_descriptor(name, help, None, counter.metric_type())?)
    }
}

/// Takes a whole line with each write.
struct Queued(&'static LineQueue);

impl Write for Queued {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.push(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Only a command that keeps running has it.
static QUEUE: OnceLock<LineQueue> = OnceLock::new();

//! Log lines for systemd's journal, which takes a line's priority from a prefix such as `<3>`.

use std::io::{self, Write};

use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

/// The variable alone proves nothing, since a child inherits it even if its stderr goes elsewhere.
pub(crate) fn is_stderr() -> bool {
    let Ok(named) = std::env::var("JOURNAL_STREAM") else { return false };
    rustix::fs::fstat(io::stderr())
        .is_ok_and(|stderr| named == format!("{}:{}", stderr.st_dev, stderr.st_ino))
}

/// Marks every line, since the journal makes an entry of each.
pub(crate) fn with_priority(level: Level, text: &str) -> String {
    let priority = match level {
        Level::ERROR => 3,
        Level::WARN => 4,
        Level::INFO => 6,
        Level::DEBUG | Level::TRACE => 7,
    };
    text.trim().lines().map(|line| format!("<{priority}>{line}\n")).collect()
}

/// Gives each event's lines the priority of its level.
pub(crate) struct Prioritised<M>(pub(crate) M);

impl<'a, M: MakeWriter<'a>> MakeWriter<'a> for Prioritised<M> {
    type Writer = EventWriter<M::Writer>;

    fn make_writer(&'a self) -> Self::Writer {
        EventWriter { level: Level::INFO, target: self.0.make_writer() }
    }

    fn make_writer_for(&'a self, event: &Metadata<'_>) -> Self::Writer {
        EventWriter { level: *event.level(), target: self.0.make_writer_for(event) }
    }
}

/// Takes a whole event with each write.
pub(crate) struct EventWriter<W> {
    level: Level,
    target: W,
}

impl<W: Write> Write for EventWriter<W> {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let lines = with_priority(self.level, &String::from_utf8_lossy(event));
        self.target.write_all(lines.as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.target.flush()
    }
}

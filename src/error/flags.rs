//! Advice may name a flag in brackets, as in "name a CA file (--ca)". That suits only the commands.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Has messages keep their flags, for the rest of the process.
#[cfg(feature = "commands")]
pub(crate) fn advise_flags() {
    IS_COMMAND.store(true, Relaxed);
}

pub(crate) fn for_reader(mut advice: String) -> String {
    while !IS_COMMAND.load(Relaxed)
        && let Some(start) = advice.find(" (--")
        && let Some(length) = advice[start..].find(')')
    {
        advice.replace_range(start..=start + length, "");
    }
    advice
}

static IS_COMMAND: AtomicBool = AtomicBool::new(false);

//! `check` and the cure, which start from the agents that run on a host. Each test is such a host.

mod cure;
mod fleet;
mod host;
mod table;
mod verdicts;

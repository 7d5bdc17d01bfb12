//! A fleet that renews from a model of Vault, under the operator's steps and faults in any order.
//!
//! Each host runs the product's own loop. The model and its rules use none of the planner's helpers.
//!
//! `cargo test --lib breaks_no_rule -- --nocapture` prints how often each rule was put to the test.
//! With `FRESHTLS_SEED=7` it replays one seed step by step, and `FRESHTLS_SEEDS` sets their number.

mod actions;
mod bugs;
mod host;
mod invariants;
mod load;
mod operator;
mod process;
mod rules;
mod tests;
mod vault;
mod world;

//! A fleet that renews from a model of Vault, under the operator's steps and faults in any order.
//!
//! `FRESHTLS_SEED=7 cargo test --lib ten_thousand -- --nocapture` replays one seed, step by step.

mod bugs;
mod host;
mod invariants;
mod operator;
mod tests;
mod vault;
mod world;

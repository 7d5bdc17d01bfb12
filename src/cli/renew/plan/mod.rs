//! The decisions of `renew`. Nothing here reads a clock, a file or a socket.

pub(crate) mod action;
pub(crate) mod agenda;
pub(crate) mod delivery;
pub(crate) mod driver;
pub(crate) mod facts;
pub(crate) mod listeners;
pub(crate) mod memory;
pub(crate) mod planner;
pub(crate) mod roots;
#[cfg(test)]
mod simulation;
pub(crate) mod stage;
pub(crate) mod supply;
#[cfg(test)]
mod tests;
pub(crate) mod time;

//! The binary, run as a user runs it.

#![cfg(feature = "cli")]
#![allow(clippy::unwrap_used)]

mod call;
mod check;
mod demo;
#[path = "../common/descriptors.rs"]
mod descriptors;
mod journal;
mod messages;
mod proxy;
mod register;
mod renew;
mod secrets;
mod support;
mod survey;
mod unattended;
mod unknown;

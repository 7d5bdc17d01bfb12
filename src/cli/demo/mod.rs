//! `freshtls demo`.

pub(crate) mod command;
mod load_once;

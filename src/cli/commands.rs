//! The commands, and the flags that all of them take.

use clap::{Parser, Subcommand};

use super::logging::LogFormat;

/// mTLS for Nomad, Consul and Vault that never keeps an old certificate.
#[derive(Parser)]
#[command(name = "freshtls", version, max_term_width = 100)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// error, warn, info or debug [default: info for commands that keep running, none for demo, else warn]
    #[arg(long, global = true, value_name = "LEVEL", help_heading = "Logs")]
    pub(crate) log_level: Option<tracing::Level>,
    /// The form of the logs on stderr
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        help_heading = "Logs"
    )]
    pub(crate) log_format: LogFormat,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show a rotation beside a client that loads its certificate once. Needs no set-up
    #[cfg(feature = "cli")]
    Demo,
    /// Call Consul, Vault or Nomad's RPC port, once or again and again
    Call(Box<super::call::Arguments>),
    /// Explain what is wrong with certificate files, a connection or a cluster, and whether a reload took
    Check(Box<super::check::command::Arguments>),
    /// Plain in, mTLS out: lend a rotating identity to a program that cannot reload its own. Or mTLS in, plain out
    Proxy(Box<super::proxy::command::Arguments>),
    /// Keep a Consul service registered, and its checks true, until stopped
    Register(Box<super::register::Arguments>),
    /// Issue a certificate from Vault, write it, signal its process, and prove that the process serves it
    Renew(Box<super::renew::command::Arguments>),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Cli {
    /// The demo tells its story in its own notes, and log lines would break into its table.
    pub(crate) fn has_log(&self) -> bool {
        match self.command {
            #[cfg(feature = "cli")]
            Command::Demo => self.log_level.is_some(),
            _ => true,
        }
    }
}

impl Command {
    pub(crate) fn runs_on(&self) -> bool {
        match self {
            Self::Call(call) => call.every.is_some(),
            Self::Check(check) => check.every.is_some(),
            Self::Proxy(_) | Self::Register(_) | Self::Renew(_) => true,
            _ => false,
        }
    }
}

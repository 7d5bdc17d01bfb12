//! The commands, and the flags that all of them take.

use clap::{Parser, Subcommand};

use super::logging::LogFormat;

/// mTLS for Nomad, Consul and Vault that never keeps an old certificate.
#[derive(Parser)]
#[command(name = "freshtls", version, max_term_width = 100)]
#[command(after_help = "Example, which examines the agents on this host:\n  sudo freshtls check")]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// error, warn, info or debug. Default: info if the command keeps running
    #[arg(long, global = true, value_name = "LEVEL", help_heading = "Logs")]
    pub(crate) log_level: Option<tracing::Level>,
    /// text or json
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        hide_possible_values = true,
        help_heading = "Logs"
    )]
    pub(crate) log_format: LogFormat,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show the fault and the fix, with no set-up
    #[cfg(feature = "cli")]
    #[command(after_help = "Example:\n  freshtls demo")]
    Demo,
    /// Call Consul, Vault or Nomad's RPC port
    Call(Box<super::call::Arguments>),
    /// Say what is wrong with certificates and servers
    Check(Box<super::check::command::Arguments>),
    /// Give mTLS to a program that cannot reload, or to a plain service
    Proxy(Box<super::proxy::command::Arguments>),
    /// Keep Consul services registered until stopped
    Register(Box<super::register::Arguments>),
    /// Keep a server's certificate issued, written and served
    Renew(Box<super::renew::command::Arguments>),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(freshtls completions bash)")]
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

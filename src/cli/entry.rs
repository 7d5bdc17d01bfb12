//! Where the process starts: the arguments, the log and the runtime.

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::{CommandFactory, FromArgMatches};

use super::call;
use super::check::command as check;
use super::commands::{Cli, Command};
#[cfg(feature = "cli")]
use super::demo::command as demo;
use super::journal;
use super::logging;
use super::process;
use super::proxy::command as proxy;
use super::register;
use super::renew::command as renew;
use super::summary::add_summaries;

/// Runs the `freshtls` command. It is no part of the API.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    // First of all, since a writer may signal at any moment and an unhandled SIGHUP kills.
    let hangup =
        signal_hook::flag::register(signal_hook::consts::SIGHUP, Arc::new(AtomicBool::new(false)));
    let arguments = Vec::from_iter(arguments);
    let command = add_summaries(Cli::command(), arguments.iter().any(|it| it == "-h"));
    let matches = command.try_get_matches_from(&arguments);
    let cli = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(error) => {
            print_usage_error(&error);
            // To a monitor, clap's usual 2 would mean "critical".
            let checking = Cli::command()
                .ignore_errors(true)
                .try_get_matches_from(&arguments)
                .is_ok_and(|found| found.subcommand_name() == Some("check"));
            return ExitCode::from(if checking && error.use_stderr() {
                check::UNKNOWN
            } else {
                error.exit_code() as u8
            });
        }
    };
    let sockets = match cli.command {
        Command::Proxy(_) => proxy::inherited_sockets(),
        _ => Ok(Vec::new()),
    };
    process::raise_open_files_limit();
    if cli.has_log() {
        logging::start(cli.log_level, cli.log_format, cli.command.runs_on());
    }
    // One thread carries more than these commands need, for the least memory and CPU.
    let runtime = hangup.and_then(|_| {
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(8).build()
    });
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(cli.command, sockets?));
        // A read that hangs on a dead mount must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    let code = outcome.unwrap_or_else(|failure| failure.report());
    logging::flush();
    code
}

/// clap quotes the argument that it cannot place, which may be a secret.
fn print_usage_error(error: &clap::Error) {
    let text = error.render().to_string();
    let _ = match crate::error::redact::redact_value(&text) {
        safe if error.use_stderr() && journal::is_stderr() => {
            let lines = journal::with_priority(tracing::Level::ERROR, &safe);
            std::io::stderr().write_all(lines.as_bytes())
        }
        safe if safe == text => error.print(),
        safe => writeln!(std::io::stderr(), "{}", safe.trim_end()),
    };
}

async fn run(command: Command, sockets: Vec<OwnedFd>) -> Result<ExitCode, process::Failure> {
    match command {
        #[cfg(feature = "cli")]
        Command::Demo => demo::run().await,
        Command::Call(arguments) => call::run(*arguments).await,
        Command::Register(arguments) => register::run(*arguments).await,
        Command::Renew(arguments) => renew::run(*arguments).await,
        Command::Proxy(arguments) => proxy::run(*arguments, sockets).await,
        Command::Check(arguments) => Ok(check::run(*arguments).await.unwrap_or_else(|failure| {
            failure.report();
            check::UNKNOWN.into()
        })),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "freshtls", &mut script);
            process::print_line(String::from_utf8_lossy(&script).trim_end())?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

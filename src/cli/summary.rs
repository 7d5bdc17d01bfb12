//! The one screen that `-h` shows of each command. `--help` lists every flag, and ends with the same example.

use clap::Command;

pub(super) fn add_summaries(mut cli: Command, is_short: bool) -> Command {
    for (name, summary) in SUMMARIES {
        cli = cli.mut_subcommand(name, |command| {
            if is_short {
                return command.override_help(summary);
            }
            let example = summary.rsplit("\n\n").next().unwrap_or_default();
            let notes = command.get_after_help().map(|notes| format!("{notes}\n\n"));
            command.after_help(notes.unwrap_or_default() + example)
        });
    }
    cli
}

const SUMMARIES: [(&str, &str); 5] = [
    ("call", include_str!("summary/call.txt")),
    ("check", include_str!("summary/check.txt")),
    ("proxy", include_str!("summary/proxy.txt")),
    ("register", include_str!("summary/register.txt")),
    ("renew", include_str!("summary/renew.txt")),
];

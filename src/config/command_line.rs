//! A command from the settings, which runs with no shell and so must not count on one.

use std::process::Stdio;
use std::str::FromStr;

use rustix::process::{Pid, Signal, kill_process_group};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use tokio::process::{Child, Command};

use super::values::one_or_many;

/// A program and its arguments. It is never empty.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub(crate) struct CommandLine(pub(crate) Vec<String>);

impl FromStr for CommandLine {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let words = shlex::split(text).ok_or("it has a quote that is not closed")?;
        // A word that was quoted or escaped is not among those of the text.
        let is_bare = |word: &&String| text.split_whitespace().any(|bare| bare == *word);
        let is_for_shell = |word: &String| word.ends_with(';') || word.starts_with(['$', '<', '>']);
        if words.iter().filter(is_bare).any(is_for_shell) {
            return Err(NO_SHELL);
        }
        Self::of(words)
    }
}

/// A string, or a list of words.
impl<'de> Deserialize<'de> for CommandLine {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let words: Vec<String> = one_or_many(input)?;
        // consul-template takes a list of one as a whole command line too.
        let command = if let [line] = &words[..] { line.parse() } else { Self::of(words) };
        command.map_err(D::Error::custom)
    }
}

impl CommandLine {
    /// It has no input, and is the leader of a group of processes, so that all can be ended.
    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(self.program());
        command.args(self.0.iter().skip(1)).stdin(Stdio::null()).process_group(0);
        // `systemctl` and others would report to our service manager in our name.
        command.env_remove("NOTIFY_SOCKET").kill_on_drop(true);
        command
    }

    /// Its arguments may hold a secret, so messages name only this.
    pub(crate) fn program(&self) -> &str {
        self.0.first().map_or("", String::as_str)
    }

    fn of(words: Vec<String>) -> Result<Self, &'static str> {
        if words.first().is_none_or(String::is_empty) {
            return Err("it is empty");
        }
        if words.iter().any(|word| ["&&", "||", "|", ">", "&", "2>&1"].contains(&word.as_str())) {
            return Err(NO_SHELL);
        }
        Ok(Self(words))
    }
}

/// Its children too, or they would pile up.
pub(crate) fn kill_all(child: &Child) {
    if let Some(group) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
        let _ = kill_process_group(group, Signal::KILL);
    }
}

const NO_SHELL: &str = "it runs with no shell. If you need one, write sh -c '...'";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_a_shell_would_understand_is_refused() {
        let lines = [
            "a; b",
            "a && b",
            "a || b",
            "a | b",
            "a &",
            "a >log",
            "a 2>&1",
            "kill -HUP $PID",
            "kill -HUP $(cat pid)",
        ];
        for line in lines {
            assert_eq!(line.parse::<CommandLine>().unwrap_err(), NO_SHELL, "{line}");
        }
    }

    #[test]
    fn quoted_syntax_and_urls_are_only_words() {
        for (line, last) in [
            ("sh -c 'a; b && c $D'", "a; b && c $D"),
            ("bash -ec \"kill -HUP $(cat pid)\"", "kill -HUP $(cat pid)"),
            ("sh -c '$(command -v touch) f'", "$(command -v touch) f"),
            ("sh -c 'a;'", "a;"),
            ("curl http://localhost/reload?a=1&b=2", "http://localhost/reload?a=1&b=2"),
            ("pkill -HUP -f ^nomad$", "^nomad$"),
            (r"find . -exec touch {} \;", ";"),
            ("reload web # and then; more\n", "web"),
        ] {
            assert_eq!(line.parse::<CommandLine>().unwrap().0.last().unwrap(), last);
        }
    }
}

//! The command of `--exec`, which runs with no shell and so must not count on one.

use std::str::FromStr;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::config::values::one_or_many;

/// A program and its arguments. It is never empty.
#[derive(Clone, Debug)]
pub(super) struct CommandLine(pub(super) Vec<String>);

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

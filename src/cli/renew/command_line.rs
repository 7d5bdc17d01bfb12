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
        let is_script = words.iter().any(|word| word.starts_with('-') && word.ends_with('c'));
        if has_shell_syntax(text.trim(), is_script) {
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
        if words.iter().any(|word| {
            ["&&", "||", "|", ">", "&"].contains(&word.as_str()) || word.starts_with("$(")
        }) {
            return Err(NO_SHELL);
        }
        Ok(Self(words))
    }
}

/// Whether a shell would do more with `text` than split it. What stands in double quotes after
/// `sh -c`, which `is_script` says, is for that shell to expand.
fn has_shell_syntax(text: &str, is_script: bool) -> bool {
    let mut quote = None;
    let mut previous = ' ';
    let mut letters = text.chars().peekable();
    while let Some(letter) = letters.next() {
        let next = letters.peek().copied().unwrap_or(' ');
        let expands =
            letter == '`' || (letter == '$' && (next.is_alphabetic() || "_({".contains(next)));
        match (quote, letter) {
            (Some(open), _) if letter == open => quote = None,
            (Some('\''), _) => {}
            (_, '\\') => drop(letters.next()),
            (Some(_), _) if expands && !is_script => return true,
            (Some(_), _) => {}
            (None, '\'' | '"') => quote = Some(letter),
            (None, '#') if previous == ' ' => return false,
            (None, ';' | '|' | '<' | '>' | '\n') => return true,
            // One in the middle of a word is most likely part of a URL.
            (None, '&') if next == '&' || next == ' ' => return true,
            (None, '~') if previous == ' ' => return true,
            (None, _) if expands => return true,
            (None, _) => {}
        }
        previous = letter;
    }
    false
}

const NO_SHELL: &str = "it runs with no shell. If you need one, write sh -c '...'";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_a_shell_would_understand_is_refused() {
        let lines = [
            "a; b",
            "a;b",
            "a&&b",
            "a || b",
            "a|b",
            "a &",
            "a >log",
            "a 2>&1",
            "a\nb",
            "kill -HUP $PID",
            "kill -HUP \"${PID}\"",
            "kill -HUP $(cat pid)",
            "kill -HUP `cat pid`",
            "~/reload",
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
            ("curl http://localhost/reload?a=1&b=2", "http://localhost/reload?a=1&b=2"),
            ("pkill -HUP -f ^nomad$", "^nomad$"),
            (r"find . -exec touch {} \;", ";"),
            ("reload web # and then; more\n", "web"),
        ] {
            assert_eq!(line.parse::<CommandLine>().unwrap().0.last().unwrap(), last);
        }
    }
}

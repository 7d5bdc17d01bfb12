//! Variables from a file, such as the environment of Nomad's unit.

use std::path::Path;

use zeroize::Zeroizing;

use super::client_settings::setting;
use crate::error::finding::Finding;
use crate::refresh::read::read_file;
use crate::util::encoding::to_utf8;

/// Blocks.
pub(super) fn read_variables(path: &Path) -> Result<Vec<(String, String)>, Finding> {
    parse_variables(&read_file(path)?.bytes, path)
}

/// Nothing is expanded or run.
pub(crate) fn parse_variables(bytes: &[u8], path: &Path) -> Result<Vec<(String, String)>, Finding> {
    let bytes = to_utf8(bytes);
    let text = Zeroizing::new(String::from_utf8_lossy(&bytes).into_owned());
    if text.contains('\0') {
        let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
        return Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect());
    }
    let mut variables = Vec::new();
    let mut lines = (1..).zip(text.lines());
    while let Some((number, line)) = lines.next() {
        // Its end may be within a quote.
        let line = line.trim_start();
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        // The line may hold a token, so it is not quoted.
        let mistake = |problem| {
            setting(format!("line {number}: {problem}"), "write it as NAME=value").at(path)
        };
        // Only a line that names one of our variables is refused for its form.
        let mut is_ours = names_ours(line);
        let (name, value) = match without_keywords(line).split_once('=') {
            Some(pair) => pair,
            None if is_ours => return Err(mistake("there is no =")),
            None => continue,
        };
        let name = name.trim();
        if is_ours && !name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') {
            return Err(mistake("there is more than a name before the ="));
        }
        let (value, has_more) = match value.trim_start().chars().next() {
            Some(quote @ ('"' | '\'')) => {
                let mut line = &value.trim_start()[1..];
                let mut value = String::new();
                let rest = loop {
                    if let Some(rest) = read_quoted(line, quote, &mut value) {
                        break without_comment(rest);
                    }
                    line = lines.next().ok_or_else(|| mistake("the quote is not closed"))?.1;
                };
                is_ours |= names_ours(rest);
                (value, rest.contains(|sign: char| !sign.is_whitespace() && sign != ';'))
            }
            Some(_) | None => {
                let mut joined = without_comment(value).to_owned();
                while joined.chars().rev().take_while(|sign| *sign == '\\').count() % 2 == 1 {
                    joined.pop();
                    joined += without_comment(lines.next().map_or("", |(_, line)| line));
                }
                (unescaped(joined.trim()), sets_more(joined.trim()))
            }
        };
        if is_ours && has_more {
            return Err(mistake("there is more than one value, or more after the quote"));
        }
        variables.push((name.into(), value));
    }
    Ok(variables)
}

/// Adds one line of a quoted value to `value`. Returns what follows the closing quote, if it is there.
fn read_quoted<'a>(line: &'a str, quote: char, value: &mut String) -> Option<&'a str> {
    let mut signs = line.chars();
    while let Some(sign) = signs.next() {
        if sign == quote {
            return Some(signs.as_str());
        } else if sign != '\\' || quote == '\'' {
            value.push(sign);
            continue;
        }
        // At the end of the line, it joins the next one.
        let escaped = signs.next()?;
        if !"\"\\$`".contains(escaped) {
            value.push(sign);
        }
        value.push(escaped);
    }
    value.push('\n');
    None
}

/// Outside quotes, a backslash stands for the sign after it.
fn unescaped(text: &str) -> String {
    let mut value = String::new();
    let mut signs = text.chars();
    while let Some(sign) = signs.next() {
        value.extend(if sign == '\\' { signs.next() } else { Some(sign) });
    }
    value
}

fn names_ours(text: &str) -> bool {
    PREFIXES.iter().any(|prefix| text.contains(prefix))
}

/// A shell's way to say that a variable is for the environment.
fn without_keywords(mut line: &str) -> &str {
    while let Some(("export" | "declare" | "typeset" | "-x", rest)) = line.split_once([' ', '\t']) {
        line = rest.trim_start();
    }
    line
}

/// Whether a shell would find a further variable in a value that has no quotes.
fn sets_more(value: &str) -> bool {
    let mut words = value.split_whitespace().skip(1);
    // A password may hold these signs, so only our own names count after them.
    let mut commands = value.split([';', '&', '|']).skip(1);
    words.any(is_assignment) || commands.any(names_ours)
}

fn is_assignment(word: &str) -> bool {
    word.split_once('=').is_some_and(|(name, _)| {
        name.chars().all(|sign| sign.is_ascii_uppercase() || sign.is_ascii_digit() || sign == '_')
    })
}

/// A `#` begins a comment only after white space.
fn without_comment(text: &str) -> &str {
    let start = [" #", "\t#"].iter().filter_map(|mark| text.find(mark)).min();
    &text[..start.unwrap_or(text.len())]
}

const PREFIXES: [&str; 4] = ["NOMAD_", "CONSUL_", "VAULT_", "BAO_"];

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<(String, String)>, Finding> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        read_variables(file.path())
    }

    #[test]
    fn each_way_that_a_shell_writes_a_variable_is_read() {
        for line in [
            "export\tVAULT_CACERT=/a#b.pem",
            "export   VAULT_CACERT=/a#b.pem",
            "declare -x VAULT_CACERT=\"/a#b.pem\"",
            "typeset -x VAULT_CACERT='/a#b.pem';",
            "VAULT_CACERT=/a#b.pem # the old one",
            "VAULT_CACERT=\"/a#b.pem\"\t# the old one\r",
        ] {
            assert_eq!(read(line).unwrap(), [("VAULT_CACERT".into(), "/a#b.pem".into())], "{line}");
        }
    }

    #[test]
    fn escapes_and_continued_lines_are_read_as_systemd_reads_them() {
        for (text, value) in [
            ("VAULT_CACERT=/a\\ b.pem", "/a b.pem"),
            ("VAULT_CACERT=/a\\\nb.pem", "/ab.pem"),
            ("VAULT_CACERT=\"/a\\\nb\\\"\\.pem\"", "/ab\"\\.pem"),
            ("VAULT_CACERT='/a\\ b'", "/a\\ b"),
            ("no sign of equality\nVAULT_CACERT=/a\\\\", "/a\\"),
        ] {
            assert_eq!(read(text).unwrap(), [("VAULT_CACERT".into(), value.into())], "{text}");
        }
    }

    #[test]
    fn white_space_before_a_line_break_in_quotes_is_kept() {
        let variables = read("VAULT_CACERT_BYTES='a \t\nb' \r").unwrap();
        assert_eq!(variables, [("VAULT_CACERT_BYTES".into(), "a \t\nb".into())]);
    }

    #[test]
    fn a_password_may_hold_a_shells_signs() {
        let variables = read("CONSUL_HTTP_AUTH=user:a;B=c&D=e").unwrap();
        assert_eq!(variables, [("CONSUL_HTTP_AUTH".into(), "user:a;B=c&D=e".into())]);
    }

    #[test]
    fn an_open_quote_in_a_large_file_is_refused() {
        let finding = read(&format!("A='{}", "abc\n".repeat(1_000_000))).unwrap_err();
        assert_eq!(finding.cause(), "line 1: the quote is not closed");
    }

    #[test]
    fn a_line_that_would_lose_one_of_our_variables_is_refused_with_its_number() {
        for line in [
            "Environment VAULT_ADDR=a",
            "setenv VAULT_ADDR a",
            "A=1 VAULT_ADDR=a",
            "A='1\n2' VAULT_ADDR=a",
            "export VAULT_ADDR=\"a\" VAULT_CACERT=b",
            "VAULT_CACERT=\"/etc\"/ca.pem",
            "A=1;VAULT_ADDR=a",
            "A=1&&VAULT_ADDR=a",
            "A=1 CONSUL_HTTP2=a",
            "VAULT_TOKEN=a;VAULT_ADDR=b",
            "VAULT_TOKEN=a; export VAULT_TOKEN",
        ] {
            let finding = read(&format!("OTHER=\"a \\\"b\\\"\"\n{line}\n")).unwrap_err();
            assert!(finding.cause().starts_with("line 2:"), "{line}: {finding}");
        }
    }
}

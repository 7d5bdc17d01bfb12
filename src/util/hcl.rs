//! Reads HCL 1 and its JSON form, as agent configs have them.
//!
//! The HCL crates read version 2, which refuses common agent configs. Messages never quote the
//! file, as it may hold tokens.

/// A setting or a block, and the line where it begins.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub(crate) key: String,
    pub(crate) line: usize,
    pub(crate) value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Null,
    Text(String),
    /// A number or a boolean, as it was written.
    Word(String),
    List(Vec<Self>),
    /// Each label of a block is one more level.
    Block(Vec<Entry>),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Mistake {
    pub(crate) line: usize,
    pub(crate) problem: String,
}

pub(crate) fn parse(text: &str) -> Result<Vec<Entry>, Mistake> {
    let json = text.trim_start().starts_with('{');
    let mut reader = Reader { rest: text, line: 1, json };
    if !json {
        return reader.entries(0);
    }
    reader.skip_blank()?;
    reader.eat("{");
    let entries = reader.entries(1)?;
    reader.skip_blank()?;
    if reader.rest.is_empty() {
        Ok(entries)
    } else {
        reader.fail("there is text after the closing brace")
    }
}

struct Reader<'a> {
    rest: &'a str,
    line: usize,
    json: bool,
}

impl<'a> Reader<'a> {
    /// Reads to the closing brace, or at depth 0 to the end.
    fn entries(&mut self, depth: usize) -> Result<Vec<Entry>, Mistake> {
        let opened = self.line;
        let mut entries = Vec::new();
        loop {
            self.skip_blank()?;
            match self.rest.chars().next() {
                None if depth == 0 => return Ok(entries),
                None => {
                    return Err(Mistake {
                        line: opened,
                        problem: "this block has no closing brace".into(),
                    });
                }
                Some('}') if depth > 0 => {
                    self.eat("}");
                    return Ok(entries);
                }
                Some(_) => entries.push(self.entry(depth, false)?),
            }
            self.skip_blank()?;
            self.eat(",");
        }
    }

    fn entry(&mut self, depth: usize, is_label: bool) -> Result<Entry, Mistake> {
        self.check_depth(depth)?;
        let line = self.line;
        let key = match self.rest.chars().next() {
            Some('"') => self.string()?,
            Some(first) if !self.json && (first.is_alphabetic() || first == '_') => {
                self.word().to_owned()
            }
            _ if is_label => return self.fail("expected `=` or `{` after a name"),
            _ => return self.fail("expected the name of a setting or a block"),
        };
        self.skip_blank()?;
        let value = if !is_label && self.eat(if self.json { ":" } else { "=" }) {
            self.value(depth)?
        } else if self.json {
            return self.fail("expected `:` after a name");
        } else if self.eat("{") {
            Value::Block(self.entries(depth + 1)?)
        } else {
            Value::Block(vec![self.entry(depth + 1, true)?])
        };
        Ok(Entry { key, line, value })
    }

    fn value(&mut self, depth: usize) -> Result<Value, Mistake> {
        self.check_depth(depth)?;
        self.skip_blank()?;
        if self.eat("{") {
            return self.entries(depth + 1).map(Value::Block);
        }
        if self.eat("[") {
            return self.list(depth + 1).map(Value::List);
        }
        if self.rest.starts_with('"') {
            return self.string().map(Value::Text);
        }
        if !self.json && self.eat("<<") {
            return self.heredoc().map(Value::Text);
        }
        let word = self.word();
        let digits = word.strip_prefix('-').unwrap_or(word);
        let is_hex =
            digits.strip_prefix("0x").is_some_and(|hex| u64::from_str_radix(hex, 16).is_ok());
        let is_number = digits.starts_with(|c: char| c.is_ascii_digit() || c == '.')
            && digits.parse::<f64>().is_ok();
        match word {
            "null" if self.json => Ok(Value::Null),
            _ if is_hex || is_number || word == "true" || word == "false" => {
                Ok(Value::Word(word.into()))
            }
            _ => self.fail("expected a value; text needs plain double quotes"),
        }
    }

    fn list(&mut self, depth: usize) -> Result<Vec<Value>, Mistake> {
        let mut items = Vec::new();
        loop {
            self.skip_blank()?;
            if self.eat("]") {
                return Ok(items);
            }
            items.push(self.value(depth)?);
            self.skip_blank()?;
            if !self.eat(",") && !self.rest.starts_with(']') {
                return self.fail("expected `,` or `]` in a list");
            }
        }
    }

    fn string(&mut self) -> Result<String, Mistake> {
        let unclosed =
            Mistake { line: self.line, problem: "this string has no closing quote".into() };
        self.eat("\"");
        // Inside `${ }`, quotes and line breaks do not end the string, and all stays as written.
        let mut text = String::new();
        let mut braces = 0usize;
        loop {
            let character = match self.next() {
                None => return Err(unclosed),
                Some('\n') if braces == 0 => return Err(unclosed),
                Some('"') if braces == 0 => return Ok(text),
                Some('\\') if braces == 0 => self.escape()?,
                Some(brace @ '{') if !self.json && (braces > 0 || text.ends_with('$')) => {
                    braces += 1;
                    brace
                }
                Some(other) => {
                    braces -= usize::from(other == '}' && braces > 0);
                    other
                }
            };
            text.push(character);
        }
    }

    fn escape(&mut self) -> Result<char, Mistake> {
        let (digits, radix) = match self.rest.chars().next() {
            Some('0'..='7') => (3, 8),
            _ => match self.next() {
                Some(same @ ('"' | '\\')) => return Ok(same),
                Some('/') if self.json => return Ok('/'),
                Some('n') => return Ok('\n'),
                Some('r') => return Ok('\r'),
                Some('t') => return Ok('\t'),
                Some('a') => return Ok('\x07'),
                Some('b') => return Ok('\x08'),
                Some('v') => return Ok('\x0b'),
                Some('f') => return Ok('\x0c'),
                Some('x') => (2, 16),
                Some('u') => (4, 16),
                Some('U') => (8, 16),
                _ => return self.fail("unknown escape in a string; write a backslash as `\\\\`"),
            },
        };
        let mut code = self.code(digits, radix)?;
        if (0xd800..0xdc00).contains(&code) && self.eat("\\u") {
            code = 0x10000 + ((code & 0x3ff) << 10 | self.code(4, 16)? & 0x3ff);
        }
        Ok(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
    }

    fn code(&mut self, digits: usize, radix: u32) -> Result<u32, Mistake> {
        let code =
            self.rest.get(..digits).and_then(|digits| u32::from_str_radix(digits, radix).ok());
        let Some(code) = code else { return self.fail("an escape in a string lacks its digits") };
        self.take(digits);
        Ok(code)
    }

    fn heredoc(&mut self) -> Result<String, Mistake> {
        let unclosed =
            Mistake { line: self.line, problem: "this heredoc has no closing marker".into() };
        let indented = self.eat("-");
        let marker = self.word();
        if marker.is_empty() || !(self.eat("\n") || self.eat("\r\n")) {
            return self.fail("expected a marker and a new line after `<<`");
        }
        let mut lines = Vec::new();
        while !self.rest.is_empty() {
            let line = self.take_line().trim_end_matches(['\r', '\n']);
            if let Some(indent) =
                line.strip_suffix(marker).filter(|indent| indent.trim().is_empty())
            {
                let indent = if indented { indent } else { "" };
                return Ok(lines
                    .into_iter()
                    .flat_map(|line: &str| [line.strip_prefix(indent).unwrap_or(line), "\n"])
                    .collect());
            }
            lines.push(line);
        }
        Err(unclosed)
    }

    fn skip_blank(&mut self) -> Result<(), Mistake> {
        loop {
            self.take(self.rest.len() - self.rest.trim_start().len());
            if self.rest.starts_with('#') || self.rest.starts_with("//") {
                self.take_line();
            } else if self.eat("/*") {
                let Some(end) = self.rest.find("*/") else {
                    return self.fail("this comment has no end");
                };
                self.take(end + 2);
            } else {
                return Ok(());
            }
        }
    }

    fn word(&mut self) -> &'a str {
        self.take(
            self.rest
                .find(|c: char| !c.is_alphanumeric() && !"_-.+".contains(c))
                .unwrap_or(self.rest.len()),
        )
    }

    fn take_line(&mut self) -> &'a str {
        self.take(self.rest.find('\n').map_or(self.rest.len(), |end| end + 1))
    }

    fn next(&mut self) -> Option<char> {
        self.rest.chars().next().inspect(|character| {
            self.take(character.len_utf8());
        })
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest.starts_with(token) && !self.take(token.len()).is_empty()
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.line += taken.matches('\n').count();
        self.rest = rest;
        taken
    }

    fn check_depth(&self, depth: usize) -> Result<(), Mistake> {
        if depth > MAX_DEPTH {
            self.fail("blocks and lists are nested more than 32 deep")
        } else {
            Ok(())
        }
    }

    fn fail<T>(&self, problem: &str) -> Result<T, Mistake> {
        Err(Mistake { line: self.line, problem: problem.into() })
    }
}

const MAX_DEPTH: usize = 32;

#[cfg(test)]
mod tests;

use fastrand::Rng;

use super::*;

/// Writes a random document, and returns what reading it must give.
struct Writer {
    rng: Rng,
    json: bool,
    text: String,
}

impl Writer {
    fn document(seed: u64) -> (String, Vec<Entry>) {
        let mut writer =
            Self { rng: Rng::with_seed(seed), json: seed.is_multiple_of(2), text: String::new() };
        let entries = if writer.json { writer.block(3) } else { writer.entries(3) };
        (writer.text, entries)
    }

    fn put(&mut self, token: &str) {
        let blanks = [" ", "\n", "\r\n\t", " # \"{\n", " // }\n", " /* [\n */ "];
        self.text += token;
        self.text += blanks[self.rng.usize(..if self.json { 3 } else { 6 })];
    }

    fn block(&mut self, depth: u8) -> Vec<Entry> {
        self.put("{");
        let entries = self.entries(depth);
        self.put("}");
        entries
    }

    fn entries(&mut self, depth: u8) -> Vec<Entry> {
        (0..self.rng.u8(..5)).map(|index| self.entry(index, depth)).collect()
    }

    fn entry(&mut self, index: u8, depth: u8) -> Entry {
        if index > 0 && (self.json || self.rng.bool()) {
            self.put(",");
        }
        let key = ["tls", "docker.volumes.enabled", "a-b_1"][self.rng.usize(..3)].to_owned();
        let line = self.text.matches('\n').count() + 1;
        let quoted = self.json || self.rng.bool();
        self.put(&if quoted { format!("{key:?}") } else { key.clone() });
        if !self.json && depth > 0 && self.rng.bool() {
            return Entry { key, line, value: Value::Block(self.block(depth - 1)) };
        }
        self.put(if self.json { ":" } else { "=" });
        Entry { key, line, value: self.value(depth) }
    }

    fn value(&mut self, depth: u8) -> Value {
        match self.rng.u8(..if depth == 0 { 2 } else { 4 }) {
            0 => {
                let word = ["true", "false", "-12", "1.5e3"][self.rng.usize(..4)];
                self.put(word);
                Value::Word(word.into())
            }
            1 => {
                let pieces = ["a", "é", "\"", "\\", "\n", "#", "//", "/*", "}", "${x}", "\u{1}"];
                let text: String = (0..5).map(|_| pieces[self.rng.usize(..pieces.len())]).collect();
                self.put(&serde_json::to_string(&text).unwrap());
                Value::Text(text)
            }
            2 => Value::Block(self.block(depth - 1)),
            _ => {
                self.put("[");
                let first = self.value(depth - 1);
                self.put(",");
                let items = vec![first, self.value(depth - 1)];
                self.put("]");
                Value::List(items)
            }
        }
    }
}

#[test]
fn what_is_written_is_read_back_with_its_lines() {
    for seed in 0..500 {
        let (text, entries) = Writer::document(seed);
        assert_eq!(parse(&text), Ok(entries), "{text}");
    }
}

#[test]
fn damage_gives_no_panic_and_a_line_inside_the_file() {
    let pieces = ["\"", "\\", "\\u", "\\ud800", "${", "<<E\n", "<<-", "/*", "{", "]", "é", "\0"];
    let mut mistakes = 0;
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let mut text = Writer::document(seed).0;
        let at = text.floor_char_boundary(rng.usize(..=text.len()));
        text.insert_str(at, pieces[rng.usize(..pieces.len())]);
        if let Err(Mistake { line, .. }) = parse(&text) {
            assert!((1..=text.matches('\n').count() + 1).contains(&line), "{text}");
            mistakes += 1;
        }
    }
    assert!(mistakes > 1000, "{mistakes}");
}

#[test]
fn deep_nesting_is_refused_before_the_stack_runs_out() {
    for (start, level) in [("", "a {"), ("", "a "), ("a = ", "["), ("", "{\"a\":")] {
        let mistake = parse(&format!("{start}{}", level.repeat(100_000))).unwrap_err();
        assert!(mistake.problem.contains("nested"), "{level}");
    }
}

//! The commands on a page of the manual, and the output that it shows for them.

pub(super) struct Page(String);

pub(super) struct Example {
    pub(super) command: String,
    shown: Vec<String>,
}

impl Page {
    pub(super) fn read(name: &str) -> Self {
        let path = format!("{}/docs/{name}.md", env!("CARGO_MANIFEST_DIR"));
        Self(std::fs::read_to_string(path).unwrap())
    }

    /// The first block in that language.
    pub(super) fn block(&self, language: &str) -> &str {
        self.blocks().find(|block| block.0 == language).unwrap().1
    }

    pub(super) fn examples(&self) -> Vec<Example> {
        let mut examples: Vec<Example> = Vec::new();
        for (language, text) in self.blocks().filter(|block| ["console", "sh"].contains(&block.0)) {
            let text = text.replace("\\\n", "");
            for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
                match if language == "sh" { Some(line) } else { line.strip_prefix("$ ") } {
                    Some(command) => {
                        examples.push(Example { command: command.into(), shown: Vec::new() });
                    }
                    None => examples.last_mut().unwrap().shown.push(line.into()),
                }
            }
        }
        examples
    }

    fn blocks(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
    }
}

impl Example {
    pub(super) fn is_failure(&self) -> bool {
        self.shown.iter().any(|line| line.starts_with("CRITICAL") || line.starts_with("ERROR"))
    }

    /// Whether each line that the page shows is in `output`, apart from serials, times, addresses and paths.
    pub(super) fn matches(&self, output: &str) -> bool {
        self.shown.iter().all(|shown| {
            output.lines().any(|line| {
                let mut words = line.split_whitespace();
                let mut fixed = shown.split_whitespace().filter(|word| !varies(word));
                fixed.all(|wanted| words.any(|word| word == wanted))
            })
        })
    }
}

fn varies(word: &str) -> bool {
    word.contains(|c: char| c.is_ascii_digit() || c == '…' || c == '/')
}

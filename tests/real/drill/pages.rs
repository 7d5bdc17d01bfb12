//! The blocks of the two pages, and which of them the drill has used.

use std::cell::RefCell;
use std::collections::BTreeSet;

pub(super) struct Pages {
    /// Each block's language and text.
    blocks: Vec<(String, String)>,
    used: RefCell<BTreeSet<String>>,
}

impl Pages {
    pub(super) fn read() -> Self {
        let mut blocks = Vec::new();
        for name in ["running-a-cluster", "rotating-a-ca"] {
            let path = format!("{}/docs/{name}.md", env!("CARGO_MANIFEST_DIR"));
            for block in std::fs::read_to_string(path).unwrap().split("```").skip(1).step_by(2) {
                let (language, text) = block.split_once('\n').unwrap();
                blocks.push((language.to_owned(), text.to_owned()));
            }
        }
        Self { blocks, used: RefCell::default() }
    }

    /// The one block that has these words. Of a `console` block it is the command alone.
    pub(super) fn block(&self, words: &str) -> String {
        let found: BTreeSet<_> = self.blocks.iter().filter(|it| it.1.contains(words)).collect();
        assert_eq!(found.len(), 1, "{words:?} must be in one block: {found:?}");
        self.take(found.first().unwrap())
    }

    /// The block that ends in these lines, for one whose words are all in another block too.
    pub(super) fn block_ending(&self, lines: &str) -> String {
        let found = self.blocks.iter().find(|block| block.1.trim_end().ends_with(lines));
        self.take(found.unwrap_or_else(|| panic!("no block ends in {lines:?}")))
    }

    pub(super) fn assert_all_used(&self) {
        for (language, text) in &self.blocks {
            let is_used = language == "text" || self.used.borrow().contains(text);
            assert!(is_used, "the drill leaves out this block:\n{text}");
        }
    }

    fn take(&self, (language, text): &(String, String)) -> String {
        self.used.borrow_mut().insert(text.clone());
        if language == "console" {
            return text.lines().find_map(|line| line.strip_prefix("$ ")).unwrap().into();
        }
        text.clone()
    }
}

/// Like `replace`, but notices when a page no longer has the words.
#[track_caller]
pub(super) fn adapt(text: &str, from: &str, to: &str) -> String {
    assert!(text.contains(from), "{from:?} is not in:\n{text}");
    text.replace(from, to)
}

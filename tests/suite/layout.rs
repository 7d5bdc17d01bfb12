//! The rules of the source tree, as docs/architecture.md states them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// A directory may import only from itself and from those before it.
const LAYERS: [&str; 17] = [
    "error",
    "util",
    "refresh",
    "identity",
    "source",
    "token",
    "tls",
    "net",
    "http",
    "metrics",
    "hashicorp",
    "config",
    "proxy",
    "check",
    "adapters",
    "testing",
    "cli",
];

/// Each file under `src`, with its text.
fn sources() -> BTreeMap<PathBuf, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut files, mut directories) = (BTreeMap::new(), vec![root.clone()]);
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory).unwrap() {
            let path = entry.unwrap().path();
            if path.is_dir() {
                directories.push(path);
            } else {
                let text = fs::read_to_string(&path).unwrap();
                files.insert(path.strip_prefix(&root).unwrap().into(), text);
            }
        }
    }
    files
}

/// Each file, with the files that its code names by `crate::` or `super::`.
fn imports() -> BTreeMap<PathBuf, BTreeSet<PathBuf>> {
    let sources = sources();
    let mut all = BTreeMap::new();
    for (file, text) in &sources {
        // These only list modules and re-export public paths.
        if ["lib.rs", "main.rs", "mod.rs", "tests.rs"].iter().any(|name| file.ends_with(name)) {
            continue;
        }
        let code = text.split("#[cfg(test)]").next().unwrap().lines();
        let code = code.filter(|line| !line.trim_start().starts_with("//"));
        let mut named = BTreeSet::new();
        for word in code.flat_map(|line| line.split([' ', '(', '<', '"', ';', '&'])) {
            let (start, rest) = match word.split_once("::") {
                Some(("crate", rest)) => (Path::new(""), rest),
                Some(("super", rest)) => (file.parent().unwrap(), rest),
                _ => continue,
            };
            let path = start.join(rest.replace("::", "/"));
            let mut candidates = path.ancestors().map(|above| above.with_extension("rs"));
            let defining = candidates.find(|candidate| sources.contains_key(candidate));
            named.insert(defining.unwrap_or_else(|| panic!("{file:?}: {word} names no file")));
        }
        // A macro names its own file.
        named.remove(file);
        all.insert(file.clone(), named);
    }
    all
}

#[test]
fn imports_point_up_the_list_of_layers() {
    let layer = |file: &Path| LAYERS.iter().position(|layer| file.starts_with(layer)).unwrap();
    for (file, named) in imports() {
        for other in named {
            assert!(layer(&other) <= layer(&file), "{file:?} imports {other:?}");
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut left = imports();
    while let Some((file, _)) =
        left.iter().find(|(_, named)| named.iter().all(|other| !left.contains_key(other)))
    {
        left.remove(&file.clone());
    }
    while let Some(file) = left.keys().find(|file| left.values().all(|by| !by.contains(*file))) {
        left.remove(&file.clone());
    }
    assert!(left.is_empty(), "{:#?}", left.keys());
}

#[test]
fn the_transport_knows_no_product() {
    for (file, text) in sources() {
        if ["tls", "net", "http", "metrics"].iter().any(|layer| file.starts_with(layer)) {
            let code = text.split("#[cfg(test)]").next().unwrap().lines();
            let code = code.filter(|line| {
                !line.trim_start().starts_with("//") && !line.contains("feature = ")
            });
            for line in code.map(str::to_lowercase) {
                let named = ["nomad", "consul", "vault"].iter().any(|name| line.contains(name));
                assert!(!named, "{file:?}: {line}");
            }
        }
    }
}

#[test]
fn the_library_names_no_flag_and_no_command() {
    let commands = ["call", "check", "demo", "proxy", "register", "renew"];
    for (file, text) in sources().iter().filter(|(file, _)| !file.starts_with("cli")) {
        for line in text.split("#[cfg(test)]").next().unwrap().lines() {
            let is_flag = |word: &str| {
                word.strip_prefix("--").is_some_and(|name| name.starts_with(char::is_lowercase))
            };
            let names_flag =
                line.split([' ', '(', '`', '"']).any(is_flag) || line.contains("clap::Args");
            let names_command = commands.iter().any(|it| line.contains(&format!("freshtls {it}")));
            assert!(!names_flag && !names_command, "{file:?}: {line}");
        }
    }
}

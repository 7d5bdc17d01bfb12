//! What the commands' messages advise can be typed.

use std::fs;
use std::path::Path;

use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};

use crate::support::{finish, freshtls, with_files};

/// The library's messages name no flag, which `tests/suite/layout.rs` checks.
#[tokio::test]
async fn each_flag_in_a_message_exists_in_the_command_that_prints_it() {
    let shared = ["args.rs", "flags.rs", "process.rs", "toml_file.rs"];
    let mut found = 0;
    for (command, sources) in [
        ("call", &["call.rs"][..]),
        ("check", &["check", "host", "routes/file.rs", "routes/spec.rs"]),
        ("proxy", &["proxy", "routes", "host"]),
        ("register", &["register.rs"]),
        ("renew", &["renew", "host"]),
    ] {
        let help = finish(&mut freshtls(&[command, "--help"])).await.stdout;
        let flags = flags_in(&help);
        for source in sources.iter().chain(&shared) {
            let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/cli").join(source);
            for line in lines_of_code(&path) {
                for flag in flags_in(&line) {
                    assert!(flags.contains(&flag), "`{command}` has no {flag}: {line}");
                    found += 1;
                }
            }
        }
    }
    assert!(found > 50, "only {found} flags were found");
}

/// Without comments and tests.
fn lines_of_code(path: &Path) -> Vec<String> {
    if path.file_stem().is_some_and(|name| name == "tests" || name == "simulation") {
        return Vec::new();
    }
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries.flat_map(|entry| lines_of_code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    code.lines().filter(|line| !line.trim_start().starts_with("//")).map(Into::into).collect()
}

fn flags_in(text: &str) -> Vec<&str> {
    let words = text.split(|sign: char| !sign.is_ascii_alphanumeric() && sign != '-');
    let is_flag = |word: &&str| {
        word.strip_prefix("--")
            .is_some_and(|name| name.starts_with(|it: char| it.is_ascii_lowercase()))
    };
    words.filter(is_flag).collect()
}

#[tokio::test]
async fn each_short_help_fits_one_screen_and_ends_with_an_example() {
    for command in ["", "call", "check", "completions", "demo", "proxy", "register", "renew"] {
        let help = async |flag| {
            let arguments = Vec::from_iter([command, flag].into_iter().filter(|it| !it.is_empty()));
            finish(&mut freshtls(&arguments)).await.stdout
        };
        let (short, long) = (help("-h").await, help("--help").await);
        assert!(short.lines().count() <= 24, "{short}");
        assert!(short.lines().all(|line| line.len() <= 100), "{short}");
        let example = short.rsplit("\n\n").next().unwrap();
        assert!(example.starts_with("Example") && long.ends_with(example), "{short}\n{long}");
        for flag in flags_in(&short) {
            assert!(flags_in(&long).contains(&flag), "`{command}` has no {flag}");
        }
    }
}

#[tokio::test]
async fn the_error_of_a_command_that_ends_at_once_has_no_time() {
    let ended = finish(&mut freshtls(&["call", "consul", "/", "--cert", "/missing.pem"])).await;
    assert!(ended.stderr.starts_with("ERROR cannot "), "{}", ended.stderr);
}

#[tokio::test]
async fn a_blank_name_is_no_name() {
    let ca = Authority::new("ca");
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::new(" ")), &ca.root_pem());
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    server.reconfigure(&ca.issue(Leaf::new(" ")), &ca.root_pem());
    let arguments = ["check", "--connect", &server.url(), "--region", "global"];
    let said = finish(&mut with_files(&arguments, &dir)).await.stdout;
    assert!(said.contains("has no subject alternative name"), "{said}");
    assert!(said.contains("and ours has no name") && !said.contains("[ ]"), "{said}");
}

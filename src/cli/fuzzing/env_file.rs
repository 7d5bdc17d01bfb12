//! The file of `--nomad-env`.

use std::path::Path;

use crate::config::client_settings::Product;
use crate::config::env_file::parse_variables;
use crate::config::settings::Settings;
use crate::error::finding::Finding;
use crate::util::encoding::to_utf8;

/// A mistake names its line and quotes nothing. Otherwise no variable is made up or lost, and all
/// read back the same once they are written out.
pub fn env_file(bytes: &[u8]) {
    let decoded = to_utf8(bytes);
    let text = String::from_utf8_lossy(&decoded);
    match parse_variables(bytes, Path::new(PATH)) {
        Ok(variables) => {
            check_against_text(&variables, &text);
            check_round_trip(&variables);
            check_settings(variables);
        }
        Err(finding) => check_mistake(&finding, &text),
    }
}

fn check_mistake(finding: &Finding, text: &str) {
    assert_eq!(finding.path(), Some(Path::new(PATH)));
    let (place, problem) = finding.cause().split_once(": ").expect("it has a place");
    let number = place.strip_prefix("line ").and_then(|number| number.parse::<usize>().ok());
    let index = number.expect("the place is a line") - 1;
    let line = text.lines().nth(index).expect("the file has that line").trim();
    assert!(!line.is_empty() && !line.starts_with('#'));
    // The line may hold a token. Our own words have no capitals or digits.
    assert!(!problem.contains(|c: char| c.is_uppercase() || c.is_numeric()), "{problem}");
}

fn check_against_text(variables: &[(String, String)], text: &str) {
    for (name, value) in variables {
        assert!(text.contains(name.as_str()));
        let is_copied = value.split('\n').all(|line| text.contains(line));
        assert!(is_copied || text.contains('\\'), "{value:?} is made up");
    }
    // With these, a line may be part of another variable's value.
    if text.contains(['\0', '"', '\'', '\\']) {
        return;
    }
    for (name, _) in text.lines().filter_map(|line| line.split_once('=')) {
        if name.starts_with("VAULT_") {
            assert!(variables.iter().any(|(read, _)| read == name.trim()), "{name} is lost");
        }
    }
}

/// Each is written in quotes as PowerShell saves a file, and as in `/proc/PID/environ`.
fn check_round_trip(variables: &[(String, String)]) {
    let mut written = Vec::new();
    let mut lines = String::from('\u{feff}');
    let mut environ = String::new();
    for (name, value) in variables {
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if is_name && !value.contains(['\'', '\r']) {
            lines += &format!("export {name}='{value}' # a comment\r\n");
            environ += &format!("{name}={value}\0");
            written.push((name.clone(), value.clone()));
        }
    }
    let utf16: Vec<u8> = lines.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for form in [&utf16, environ.as_bytes()] {
        assert_eq!(parse_variables(form, Path::new(PATH)).expect("it is well formed"), written);
    }
}

/// No file turns verification off.
fn check_settings(variables: Vec<(String, String)>) {
    let last = variables.iter().rfind(|(name, _)| name == "VAULT_SKIP_VERIFY");
    let asks_to_skip = last.is_some_and(|(_, value)| value == "true" || value == "1");
    let settings = Settings::from_vars(variables);
    drop(settings.resolve(Product::Nomad));
    drop(settings.resolve(Product::Consul));
    assert!(settings.resolve(Product::Vault).is_err() || !asks_to_skip);
}

const PATH: &str = "/etc/nomad.env";

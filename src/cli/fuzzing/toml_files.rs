//! The route file, and the file of `renew`.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use toml::de::{DeTable, DeValue};

use crate::cli::renew::settings::RenewFile;
use crate::cli::routes::file::RouteFile;
use crate::cli::routes::settings::RouteSettings;
use crate::error::call::Error;
use crate::net::options::Options;
use crate::proxy::spec::{Listen, RouteSpec};
use crate::util::encoding::to_utf8;

/// A mistake names its line. Otherwise the file reads back the same once it is printed, and no
/// route is more open than it says.
pub fn route_file(bytes: &[u8]) {
    let Some(file) = parse(bytes, RouteFile::parse) else { return };
    let printed = file.to_toml().expect("its names are UTF-8");
    let again = RouteFile::parse(printed.as_bytes(), Path::new(PATH)).expect("it reads back");
    assert_eq!(again.to_toml().expect("its names are UTF-8"), printed);
    assert_eq!(again.metrics, file.metrics);
    assert_eq!(again.routes.len(), file.routes.len());
    for (route, read_back) in file.routes.iter().zip(&again.routes) {
        assert!(route.has_same_identity_as(read_back));
        assert!(route.identity.clone().paths_mut().all(|path| path.is_absolute()));
        let spec = RouteSpec::of(route, &Options::new());
        match (spec, RouteSpec::of(read_back, &Options::new())) {
            (Ok(spec), Ok(same)) => {
                assert_eq!(spec.config, same.config);
                check_closed(route, &spec);
            }
            (Err(_), Err(_)) => {}
            (Ok(_), Err(error)) | (Err(error), Ok(_)) => panic!("only one form fails: {error}"),
        }
    }
    if let Err(error) = file.check() {
        line_of(&error, &text_of(bytes));
    }
}

/// A mistake names its line. Otherwise each certificate has a name and a directory of its own and
/// one source, and no path depends on the working directory.
pub fn renew_file(bytes: &[u8]) {
    let Some(file) = parse(bytes, RenewFile::parse) else { return };
    let mut names = BTreeSet::new();
    let mut directories = BTreeSet::new();
    assert!(!file.certificates.is_empty());
    for mut settings in file.certificates {
        // A worker checks again, after the paths have been completed.
        settings.validate().expect("it was valid in the file");
        assert!(names.insert(settings.name().to_owned()));
        let is_issued = settings.identity.vault_pki.is_some();
        assert_ne!(is_issued, settings.identity.cert.is_some());
        assert_eq!(is_issued, settings.out.is_some());
        assert!(settings.identity.paths_mut().all(|path| path.is_absolute()));
        assert!(settings.out.iter().chain(&settings.pid_file).all(|path| path.is_absolute()));
        assert!(settings.out.is_none_or(|out| directories.insert(out)));
    }
}

fn check_closed(route: &RouteSettings, spec: &RouteSpec) {
    let is_loopback = |address: IpAddr| address.to_canonical().is_loopback();
    assert_eq!(spec.allowed.is_some(), !route.allow_request.is_empty());
    if spec.kind.is_inbound {
        let identity = &route.identity;
        assert!(identity.ca.is_some() || identity.ca_pem.is_some() || identity.vault_pki.is_some());
        assert!(!route.allow_peer.is_empty());
        for backend in &spec.upstreams {
            let host = backend.host();
            assert!(
                route.allow_remote || host == "localhost" || host.parse().is_ok_and(is_loopback)
            );
        }
    } else {
        assert!(spec.upstreams.iter().all(|upstream| upstream.tls));
        // A name is judged once it is resolved.
        if let Listen::Tcp { host, .. } = &spec.listen
            && let Ok(address) = host.parse()
        {
            assert!(route.allow_remote || is_loopback(address));
        }
    }
}

/// A comment above the file changes nothing but the line of a mistake.
fn parse<T>(bytes: &[u8], parser: fn(&[u8], &Path) -> Result<T, Error>) -> Option<T> {
    let text = text_of(bytes);
    // A second byte order mark is skipped too, but only at the start.
    if text.starts_with('\u{feff}') || names_an_account(&text) {
        return None;
    }
    let lower = format!("# a comment\n{text}");
    match (parser(bytes, Path::new(PATH)), parser(lower.as_bytes(), Path::new(PATH))) {
        (Ok(file), Ok(_)) => Some(file),
        (Err(error), Err(moved)) => {
            let has_no_table = error.to_string().contains("there is no [[");
            let expected = if has_no_table { 1 } else { line_of(&error, &text) + 1 };
            assert_eq!(line_of(&moved, &lower), expected, "{error}");
            None
        }
        (Ok(_), Err(error)) | (Err(error), Ok(_)) => panic!("a comment matters: {error}"),
    }
}

/// The message is one line, and begins with a line that the file has.
fn line_of(error: &Error, text: &str) -> usize {
    let message = error.to_string();
    assert!(!message.contains(char::is_control), "{message:?}");
    let rest = message.strip_prefix(&format!("{PATH:?}, line "));
    let number = rest.and_then(|rest| rest.split(':').next()?.parse().ok());
    let number = number.unwrap_or_else(|| panic!("no line is named: {message}"));
    assert!((1..=text.split('\n').count()).contains(&number), "{message}");
    number
}

/// The system would look such a name up, and may ask a directory server for it.
fn names_an_account(text: &str) -> bool {
    let Ok(top) = DeTable::parse(text) else { return false };
    let lists = top.get_ref().values().filter_map(|value| value.get_ref().as_array());
    let tables = lists.flatten().filter_map(|value| value.get_ref().as_table());
    let is_id = |text: &str| text.parse::<u32>().is_ok();
    tables.flatten().any(|(key, value)| {
        let key = key.get_ref();
        let is_name = match value.get_ref() {
            DeValue::String(text) if key == "owner" => !text.splitn(2, ':').all(is_id),
            DeValue::String(text) => !is_id(text),
            DeValue::Integer(number) => number.radix() != 10 || !is_id(number.as_str()),
            _ => false,
        };
        is_name && (key.ends_with("owner") || key.ends_with("group"))
    })
}

fn text_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&to_utf8(bytes)).into_owned()
}

const PATH: &str = "/etc/freshtls/input.toml";

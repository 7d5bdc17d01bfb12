//! The parts of a Nomad agent's config that concern us, merged by Nomad's own rules.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use super::client_settings::setting;
use crate::error::finding::Finding;
use crate::refresh::read::{explain, read_config};
use crate::util::encoding::to_utf8;
use crate::util::hcl::{self, Entry, Mistake, Value};

#[derive(Clone, Default)]
pub(crate) struct Agent {
    /// By names such as `consul.address`. A block that is present has its bare name here too.
    values: BTreeMap<String, Located>,
    /// Such as `vault block "other"`.
    pub(crate) named_blocks: Vec<String>,
    /// The address and the TLS settings of each `keyring "transit"`.
    pub(crate) transit_keyrings: Vec<BTreeMap<&'static str, String>>,
    pub(super) servers: Vec<String>,
    pub(super) retry_join: Vec<String>,
}

#[derive(Clone)]
struct Located {
    text: String,
    file: PathBuf,
    line: usize,
}

impl Agent {
    /// Merges a file, or a directory's `.hcl` and `.json` files in the order of their names.
    pub(super) fn merge(&mut self, path: &Path) -> Result<(), Finding> {
        let files = config_files(path)?;
        if files.is_empty() {
            let fix = "name what Nomad's -config names";
            return Err(setting("the directory holds no .hcl or .json file", fix).at(path));
        }
        files.iter().try_for_each(|file| self.merge_file(file))
    }

    pub(crate) fn has(&self, block: &str) -> bool {
        self.values.contains_key(block)
    }

    pub(crate) fn text(&self, name: &str) -> Option<String> {
        self.values.get(name).map(|value| value.text.clone())
    }

    pub(crate) fn flag(&self, name: &str) -> Option<bool> {
        go_bool(&self.values.get(name)?.text)
    }

    /// The file and line at which a key of `block` has this value.
    #[cfg(feature = "commands")]
    pub(crate) fn origin_of(&self, block: &str, is_it: impl Fn(&str) -> bool) -> Option<String> {
        let mut values =
            self.values.iter().filter(|(name, _)| name.starts_with(&format!("{block}.")));
        let (name, Located { file, line, .. }) = values.find(|(_, value)| is_it(&value.text))?;
        Some(format!("{name} in {file:?}, line {line}"))
    }

    /// A finding that points at the line which set `name`.
    pub(crate) fn complain(&self, name: &str, problem: &str, fix: &str) -> Finding {
        match self.values.get(name) {
            Some(Located { file, line, .. }) => {
                setting(format!("line {line}: {name} {problem}"), fix).at(file)
            }
            None => setting(format!("{name} {problem}"), fix),
        }
    }

    fn merge_file(&mut self, file: &Path) -> Result<(), Finding> {
        self.merge_bytes(&read_config(file)?.bytes, file)
    }

    pub(crate) fn merge_bytes(&mut self, bytes: &[u8], file: &Path) -> Result<(), Finding> {
        let text = to_utf8(bytes);
        let merged =
            hcl::parse(&String::from_utf8_lossy(&text)).and_then(|top| self.merge_top(&top, file));
        let fix = "correct that line; `nomad config validate` checks the whole file";
        merged.map_err(|Mistake { line, problem }| {
            setting(format!("line {line}: {problem}"), fix).at(file)
        })
    }

    fn merge_top(&mut self, top: &[Entry], file: &Path) -> Result<(), Mistake> {
        self.merge_values("", top, &["region", "bind_addr"], file)?;
        for (name, keys) in [
            ("ports", &["http", "rpc"][..]),
            ("addresses", &["http", "rpc"]),
            ("server", &["enabled"]),
            ("client", &["enabled"]),
        ] {
            for (line, block) in blocks(top, name)? {
                self.merge_block(name, line, block, keys, file)?;
            }
        }
        if let Some((line, tls)) = at_most_one(top, "tls")? {
            let known = |entry: &&Entry| TLS.iter().any(|key| entry.key.eq_ignore_ascii_case(key));
            if let Some(unknown) = tls.iter().find(|entry| !known(entry)) {
                return Err(Mistake {
                    line: unknown.line,
                    problem: format!("tls has no setting \"{}\"", unknown.key),
                });
            }
            self.merge_block("tls", line, tls, TLS, file)?;
        }
        for (name, keys) in [("consul", CONSUL), ("vault", VAULT)] {
            for (line, block) in blocks(top, name)? {
                // Other names are further clusters, for Nomad Enterprise's workloads.
                match text(block, "name")? {
                    None | Some((_, "default")) => {
                        self.merge_block(name, line, block, keys, file)?
                    }
                    Some((_, cluster)) => {
                        self.named_blocks.push(format!("{name} block {cluster:?}"))
                    }
                }
            }
        }
        for (_, keyrings) in blocks(top, "keyring")? {
            for (_, transit) in blocks(keyrings, "transit")? {
                let mut values = BTreeMap::new();
                for key in TRANSIT {
                    values.extend(text(transit, key)?.map(|(_, text)| (*key, text.to_owned())));
                }
                self.transit_keyrings.push(values);
            }
        }
        // A server's own server_join has gossip ports, which are no use to us.
        for (_, client) in blocks(top, "client")? {
            self.servers.extend(list(client, "servers")?);
            let retry_join = at_most_one(client, "server_join")?
                .map(|(_, join)| list(join, "retry_join"))
                .transpose()?;
            if let Some(retry_join) = retry_join.filter(|list| !list.is_empty()) {
                self.retry_join = retry_join;
            }
        }
        Ok(())
    }

    fn merge_block(
        &mut self,
        name: &str,
        line: usize,
        block: &[Entry],
        keys: &[&str],
        file: &Path,
    ) -> Result<(), Mistake> {
        self.values.insert(name.into(), Located { text: String::new(), file: file.into(), line });
        self.merge_values(&format!("{name}."), block, keys, file)
    }

    fn merge_values(
        &mut self,
        prefix: &str,
        block: &[Entry],
        keys: &[&str],
        file: &Path,
    ) -> Result<(), Mistake> {
        for key in keys {
            let Some((line, text)) = text(block, key)? else { continue };
            if FLAGS.contains(key) && !["ports.", "addresses."].contains(&prefix) {
                let flag = go_bool(text).ok_or_else(|| Mistake {
                    line,
                    problem: format!("{key} must be true or false"),
                })?;
                // Nomad lets a later file switch these on, but never off.
                if prefix == "tls." && !flag {
                    continue;
                }
            }
            self.values.insert(
                format!("{prefix}{key}"),
                Located { text: text.into(), file: file.into(), line },
            );
        }
        Ok(())
    }
}

/// What a running agent adds to its config.
#[cfg(feature = "commands")]
impl Agent {
    /// Sets a value and its block, as a flag does.
    pub(crate) fn set(&mut self, name: &str, text: &str, origin: &Path) {
        let located = |text: &str| Located { text: text.into(), file: origin.into(), line: 1 };
        if let Some((block, _)) = name.split_once('.') {
            self.values.entry(block.into()).or_insert(located(""));
        }
        self.values.insert(name.into(), located(text));
    }

    /// The names of the values that [`set`](Self::set) has set.
    pub(crate) fn set_by_flags(&self) -> impl Iterator<Item = &str> {
        let flags = self.values.iter().filter(|(_, value)| value.file.ends_with("cmdline"));
        flags.map(|(name, _)| name.as_str())
    }

    pub(crate) fn place_files(&mut self, place: impl Fn(&str) -> PathBuf) {
        for (name, value) in &mut self.values {
            if name.ends_with("_file") || name.ends_with("_path") {
                value.text = place(&value.text).to_string_lossy().into();
            }
        }
    }

    pub(crate) fn unset(&mut self, name: &str) {
        self.values.remove(name);
    }
}

/// A file itself, or a directory's `.hcl` and `.json` files in the order of their names.
pub(crate) fn config_files(path: &Path) -> Result<Vec<PathBuf>, Finding> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let listed = std::fs::read_dir(path)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = listed.map_err(|error| explain(path, &error))?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        (name.ends_with(".hcl") || name.ends_with(".json"))
            && !name.starts_with(".#")
            && !file.is_dir()
    });
    files.sort();
    Ok(files)
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.values.keys()).finish()
    }
}

fn named<'a>(entries: &'a [Entry], key: &'a str) -> impl Iterator<Item = &'a Entry> {
    entries
        .iter()
        .filter(move |entry| entry.key.eq_ignore_ascii_case(key) && entry.value != Value::Null)
}

/// In JSON, a block may be an object or a list of objects.
fn blocks<'a>(entries: &'a [Entry], key: &'a str) -> Result<Vec<(usize, &'a [Entry])>, Mistake> {
    let mut found = Vec::new();
    for Entry { line, value, .. } in named(entries, key) {
        for value in
            if let Value::List(items) = value { items } else { std::slice::from_ref(value) }
        {
            let Value::Block(block) = value else {
                return Err(Mistake { line: *line, problem: format!("{key} must be a block") });
            };
            found.push((*line, block.as_slice()));
        }
    }
    Ok(found)
}

fn at_most_one<'a>(
    entries: &'a [Entry],
    key: &'a str,
) -> Result<Option<(usize, &'a [Entry])>, Mistake> {
    match blocks(entries, key)?[..] {
        [_, (line, _), ..] => {
            Err(Mistake { line, problem: format!("a file may have only one {key} block") })
        }
        ref one => Ok(one.first().copied()),
    }
}

/// Of a key that is set twice, Nomad takes the second.
fn attribute<'a>(entries: &'a [Entry], key: &'a str) -> Option<&'a Entry> {
    named(entries, key).last()
}

/// An empty value counts as unset, so that it overrides nothing.
fn text<'a>(entries: &'a [Entry], key: &'a str) -> Result<Option<(usize, &'a str)>, Mistake> {
    match attribute(entries, key) {
        Some(Entry { line, value: Value::Text(text) | Value::Word(text), .. }) => {
            Ok((!text.is_empty()).then_some((*line, text)))
        }
        Some(Entry { line, .. }) => {
            Err(Mistake { line: *line, problem: format!("{key} must be a single value") })
        }
        None => Ok(None),
    }
}

fn list(entries: &[Entry], key: &str) -> Result<Vec<String>, Mistake> {
    let Some(Entry { line, value, .. }) = attribute(entries, key) else { return Ok(Vec::new()) };
    let text = |item: &Value| {
        if let Value::Text(text) | Value::Word(text) = item { Some(text.clone()) } else { None }
    };
    let texts =
        if let Value::List(items) = value { items.iter().map(text).collect() } else { None };
    texts
        .ok_or_else(|| Mistake { line: *line, problem: format!("{key} must be a list of strings") })
}

pub(crate) fn go_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

const TLS: &[&str] = &[
    "http",
    "rpc",
    "ca_file",
    "cert_file",
    "key_file",
    "verify_server_hostname",
    "verify_https_client",
    "rpc_upgrade_mode",
    "tls_min_version",
    "tls_cipher_suites",
    "tls_prefer_server_cipher_suites",
];
const CONSUL: &[&str] = &[
    "address",
    "token",
    "auth",
    "namespace",
    "ssl",
    "verify_ssl",
    "ca_file",
    "cert_file",
    "key_file",
    "server_service_name",
    "client_auto_join",
    "timeout",
    "grpc_address",
    "grpc_ca_file",
    "share_ssl",
];
const VAULT: &[&str] = &[
    "enabled",
    "address",
    "namespace",
    "ca_file",
    "ca_path",
    "cert_file",
    "key_file",
    "tls_server_name",
    "tls_skip_verify",
    "token",
];
const TRANSIT: &[&str] =
    &["address", "tls_ca_cert", "tls_client_cert", "tls_client_key", "tls_server_name"];
const FLAGS: &[&str] = &[
    "http",
    "rpc",
    "verify_server_hostname",
    "verify_https_client",
    "rpc_upgrade_mode",
    "ssl",
    "verify_ssl",
    "client_auto_join",
    "enabled",
    "tls_skip_verify",
];

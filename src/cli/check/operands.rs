//! What a person means by the words after `freshtls check`.

use std::path::{Path, PathBuf};

use crate::cli::host::nomad::NomadAgent;
use crate::cli::host::process::is_among;
use crate::cli::host::servers::Server;
use crate::cli::process::Failure;
use crate::config::agent::config_files;
use crate::config::client_settings::Product;
use crate::config::settings::Settings;

#[derive(Default)]
pub(super) struct Operands {
    /// Certificates and keys.
    pub(super) files: Vec<PathBuf>,
    pub(super) urls: Vec<String>,
    pub(super) nomad_configs: Vec<PathBuf>,
    /// Those of a running Consul or Vault.
    pub(super) server_configs: Vec<PathBuf>,
}

impl Operands {
    /// Blocks.
    pub(super) fn sort(words: &[PathBuf]) -> Result<Self, Failure> {
        let mut sorted = Self::default();
        for word in words {
            let is_config =
                word.is_dir() || word.extension().is_some_and(|it| it == "hcl" || it == "json");
            if let Some(url) = word.to_str().filter(|_| !word.exists()).and_then(as_url) {
                sorted.urls.push(url);
            } else if is_config && Server::all().iter().any(|it| is_among(word, &it.configs)) {
                sorted.server_configs.push(word.clone());
            } else if is_config && is_nomads(word) {
                sorted.nomad_configs.push(word.clone());
            } else if word.is_dir() {
                sorted.files.extend(certificate_files(word)?);
            } else {
                sorted.files.push(word.clone());
            }
        }
        Ok(sorted)
    }
}

/// A bare address gets the protocol that its port suggests.
fn as_url(word: &str) -> Option<String> {
    if word.contains("://") {
        return Some(word.into());
    }
    let (_, port) = word.rsplit_once(':').filter(|_| !word.contains('/'))?;
    let scheme = match port.parse::<u16>().ok()? {
        4647 => "nomad",
        8300 => "consul",
        443 | 4646 | 8200 | 8443 | 8501 => "https",
        _ => "tls",
    };
    Some(format!("{scheme}://{word}"))
}

fn is_nomads(path: &Path) -> bool {
    if NomadAgent::reading(&[path.into()]).is_some() {
        return true;
    }
    let has_hcl = config_files(path)
        .is_ok_and(|files| files.iter().any(|file| file.extension().is_some_and(|it| it == "hcl")));
    match Settings::from_vars([("", ""); 0]).nomad_config(path) {
        Ok(settings) => [Product::Nomad, Product::Consul, Product::Vault]
            .into_iter()
            .any(|it| settings.is_configured(it)),
        // Its mistake is then shown. A JSON file may be anything, such as Vault's reply.
        Err(_) => has_hcl,
    }
}

fn certificate_files(directory: &Path) -> Result<Vec<PathBuf>, Failure> {
    let failed = |why: String| Failure::new(format!("cannot check {directory:?}: {why}"));
    let mut files = Vec::new();
    for entry in directory.read_dir().map_err(|error| failed(error.to_string()))? {
        let path = entry.map_err(|error| failed(error.to_string()))?.path();
        if path.extension().is_some_and(|it| EXTENSIONS.iter().any(|known| it == *known))
            && !path.is_dir()
        {
            files.push(path);
        }
    }
    if files.is_empty() {
        let endings = EXTENSIONS.join(", .");
        return Err(failed(format!(
            "it has no agent's config, and no file that ends in .{endings}. Fix: name the files themselves"
        )));
    }
    files.sort();
    Ok(files)
}

const EXTENSIONS: [&str; 5] = ["pem", "crt", "cer", "cert", "key"];

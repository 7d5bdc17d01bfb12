//! Writes the tables that keep a host's certificates as they are. It blocks.

use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueEnum;
use nix::unistd::{Group, User};
use toml::Value;

use super::set::FILE_NAMES;
use super::settings::RenewSettings;
use crate::check::stale::CertFile;
use crate::cli::host::nomad::{NomadAgent, own_ports};
use crate::cli::host::variables::variable_for;
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::hashicorp::vault::dialect::KeyType;
use crate::identity::certificate::Certificate;

/// `flags` name the files if no config does. Their command, pid file and listeners are for the first table.
pub(super) fn print_config(
    flags: &RenewSettings,
    nomad_configs: &[PathBuf],
) -> Result<String, Error> {
    let mut text = String::from(HEAD);
    let mut flags = flags.clone();
    let mut identities =
        Vec::from_iter(flags.identity.cert.is_some().then(|| ("", flags.identity.clone())));
    if identities.is_empty() && !nomad_configs.is_empty() {
        let running = NomadAgent::reading(nomad_configs);
        let mut sources = Settings::from_vars([("", ""); 0]);
        match &running {
            Some(agent) => sources = agent.settings()?,
            None => {
                text += NO_PROCESS;
                for config in nomad_configs {
                    sources = sources.nomad_config(config)?;
                }
            }
        }
        for product in [Product::Nomad, Product::Consul, Product::Vault] {
            let Some(found) =
                sources.is_configured(product).then(|| sources.resolve(product)).transpose()?
            else {
                continue;
            };
            if let Some(file) = found.cert.as_ref().filter(|file| file.is_relative()) {
                let why = format!(
                    "{file:?} starts at Nomad's working directory, which is known only while Nomad runs"
                );
                return Err(Error::invalid(why)
                    .with_fix("start Nomad and use sudo, or write that path in full"));
            }
            if found.cert.is_some() && identities.iter().all(|(_, known)| known.cert != found.cert)
            {
                identities.push((product.name(), found));
            }
        }
        if flags.verify.is_empty() {
            let ports = own_ports(&sources.agent, running.as_ref().map(|agent| &agent.process));
            for port in ports.into_iter().flatten() {
                let host = port.address.host();
                flags.verify.push(port.to_string().replace(host, &portable(host)));
            }
        }
    }
    if identities.is_empty() {
        return Err(Error::invalid(
            "no certificate is named. Fix: give --cert, --key and --ca, or a --nomad-config with TLS files",
        ));
    }
    let mut names = Vec::new();
    for (index, (block, identity)) in identities.iter().enumerate() {
        text += "\n[[certificate]]\n";
        let mut keys = keys_for(identity)?;
        let common_name = keys.iter().find(|(key, _)| *key == "common_name").map(|it| it.1.clone());
        if names.contains(&common_name) {
            keys.insert(0, ("name", (*block).into()));
        }
        names.push(common_name);
        if ["consul", "vault"].contains(block) {
            text +=
                "# Nomad never reloads this one, so it needs the proxy too (docs/cure-nomad.md).\n";
        } else if index == 0 {
            keys.extend(delivery(&flags, *block == "nomad")?);
        }
        for (key, value) in keys {
            let _ = writeln!(text, "{key} = {value}");
        }
    }
    Ok(text)
}

type Keys = Vec<(&'static str, Value)>;

fn keys_for(identity: &ClientSettings) -> Result<Keys, Error> {
    let absolute = |path: &PathBuf| std::path::absolute(path).map_err(Error::invalid);
    let cert = identity.cert.as_ref().map(absolute).transpose()?.unwrap_or_default();
    let key = identity.key.as_ref().map(absolute).transpose()?.unwrap_or(cert.clone());
    let ca = identity.ca.as_ref().filter(|ca| !ca.is_dir()).map(absolute).transpose()?;
    let read =
        |path: &Path| CertFile::read(path).map_err(|it| LoadError::new("the certificate", it));
    let file = read(&cert)?;
    let leaf = file.leaf();
    let out = cert.parent().unwrap_or(&cert);
    let name =
        |path: &Path| Value::from(&*path.strip_prefix(out).unwrap_or(path).to_string_lossy());
    let mut keys = names_of(leaf);
    keys.push(("out", Value::from(&*out.to_string_lossy())));
    let own = |usual: &str| {
        Value::from(format!("{}.{usual}", cert.file_name().unwrap_or_default().display()))
    };
    if key == cert {
        keys.extend([
            ("bundle_name", name(&cert)),
            ("cert_name", own(FILE_NAMES[0])),
            ("key_name", own(FILE_NAMES[1])),
        ]);
    } else {
        keys.extend([("cert_name", name(&cert)), ("key_name", name(&key))]);
    }
    // The system's bundle is not ours to write.
    let ca = ca.filter(|ca| Some(ca) != openssl_probe::probe().cert_file.as_ref());
    keys.push(("ca_name", ca.as_deref().map_or(own(FILE_NAMES[2]), name)));
    if let Some(ca) = ca {
        // A peer that presents its leaf alone is admitted only by a file that has the intermediate.
        let has_issuer =
            read(&ca)?.certificates.iter().any(|it| leaf.is_issued_by(it) && !it.is_self_signed());
        keys.push(("trust", if has_issuer { "issuer" } else { "root" }.into()));
    }
    let key_type = KeyType::of(leaf).and_then(|it| it.to_possible_value());
    keys.extend(key_type.map(|it| ("key_type", it.get_name().into())));
    keys.push(("ttl", lifetime(leaf).into()));
    let found =
        key.metadata().map_err(|error| Error::invalid(format!("cannot see {key:?}: {error}")))?;
    let user = User::from_uid(found.uid().into())
        .ok()
        .flatten()
        .map_or(found.uid().to_string(), |it| it.name);
    let group = Group::from_gid(found.gid().into())
        .ok()
        .flatten()
        .map_or(found.gid().to_string(), |it| it.name);
    keys.push(("owner", format!("{user}:{group}").into()));
    // A key that everybody may read stays so on this host, but a new host's is private.
    if found.mode() & 0o007 == 0 {
        keys.push(("key_mode", format!("{:04o}", found.mode() & 0o777).into()));
    }
    Ok(keys)
}

fn names_of(leaf: &Certificate) -> Keys {
    let common_name = leaf.common_name().filter(|name| !name.is_empty());
    let mut others = [leaf.names(), leaf.emails().to_vec()].concat();
    others.retain(|name| Some(name.as_str()) != common_name);
    let mut keys = Vec::from_iter(common_name.map(|name| ("common_name", portable(name).into())));
    if !others.is_empty() {
        keys.push(("alt_name", Vec::from_iter(others.iter().map(|name| portable(name))).into()));
    }
    keys
}

fn delivery(flags: &RenewSettings, is_nomad: bool) -> Result<Keys, Error> {
    let mut keys = Keys::new();
    match (&flags.exec, &flags.pid_file) {
        (Some(exec), _) => {
            let words =
                shlex::try_join(exec.0.iter().map(String::as_str)).map_err(Error::invalid)?;
            keys.push(("exec", words.into()));
        }
        (None, Some(file)) => {
            let file = std::path::absolute(file).map_err(Error::invalid)?;
            keys.push(("pid_file", Value::from(&*file.to_string_lossy())));
        }
        (None, None) => keys.extend(is_nomad.then(|| ("exec", "systemctl reload nomad".into()))),
    }
    if !flags.verify.is_empty() {
        keys.push(("verify", flags.verify.clone().into()));
    }
    Ok(keys)
}

/// Vault dates a certificate 30 s back, which is no part of what was asked for.
fn lifetime(leaf: &Certificate) -> String {
    let seconds = leaf.not_after().unix().abs_diff(leaf.not_before().unix());
    let asked = if seconds % 60 >= 30 { seconds - 30 } else { seconds };
    let rounded = if asked > 600 { asked - asked % 60 } else { asked.max(1) };
    if rounded % 3600 == 0 {
        return format!("{}h", rounded / 3600);
    }
    humantime::format_duration(Duration::from_secs(rounded)).to_string()
}

fn portable(name: &str) -> String {
    variable_for(name).unwrap_or(name.into())
}

const HEAD: &str = r#"# Add the role and the login here, where they count for each table. For example:
# vault_pki = "pki/nomad"
# vault_token_command = "vault login -method=aws -token-only"
# Then stop the program that writes these files now. Give each Nomad server a `turn`, and any other
# server an `exec` that has it reload.
"#;
const NO_PROCESS: &str =
    "# No Nomad is seen to run with this config, so its flags and its environment are not known.\n";

//! What the commands `nomad`, `consul` and `vault` would use in this shell.

use std::time::Duration;

use super::identity::{Kind, SurveyedIdentity};
use crate::config::client_settings::{ClientSettings, Product};
use crate::config::settings::Settings;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::net::options::Options;

/// One for each product whose variables name a server or a file.
pub(super) fn shell_identities(shell: &Settings, flags: &ClientSettings) -> Vec<SurveyedIdentity> {
    let mut found = Vec::new();
    for (product, name, variable) in [
        (Product::Nomad, "nomad-http", "NOMAD_ADDR"),
        (Product::Consul, "consul", "CONSUL_HTTP_ADDR"),
        (Product::Vault, "vault", "VAULT_ADDR"),
    ] {
        let mut surveyed = SurveyedIdentity::resolved(name, product, shell, flags);
        let address = shell.var(variable);
        surveyed.kind = Kind::Shell { has_address: address.is_some() };
        if let Some(settings) = surveyed.settings.as_mut().filter(|_| product == Product::Nomad) {
            *settings = for_nomads_http_api(shell, settings.clone(), flags);
        }
        if address.is_some()
            || surveyed.settings.as_ref().is_none_or(|it| it.cert.is_some() || it.ca.is_some())
        {
            found.push(surveyed);
        }
    }
    found
}

/// The usual settings of Nomad are for its RPC port, which takes only agents.
pub(super) fn for_nomads_http_api(
    shell: &Settings,
    settings: ClientSettings,
    flags: &ClientSettings,
) -> ClientSettings {
    ClientSettings {
        addresses: Vec::from_iter(shell.var("NOMAD_ADDR")),
        server_name: flags.server_name.clone().or(shell.var("NOMAD_TLS_SERVER_NAME")),
        region: None,
        ..settings
    }
}

/// Set if Vault calls the shell's token dead. Any other failure is found by the probe.
pub(super) async fn dead_token(shell: &Settings, timeout: Duration) -> Option<Finding> {
    let settings = shell.resolve(Product::Vault).ok()?;
    let origin = match (&settings.token, &settings.token_file) {
        (Some(_), _) => "VAULT_TOKEN".into(),
        (None, file) => format!("{:?}", file.as_ref()?),
    };
    let shell = shell.clone().options(Options::new().timeout(timeout).retry_window(Duration::ZERO));
    let error = shell.vault().await.ok()?.look_up_own_token().await.err()?;
    let cause = format!("Vault does not know the token in {origin}, so it has likely expired");
    (error.kind() == ErrorKind::TokenDead)
        .then(|| Finding::critical(Fault::Refused, cause, "run `vault login`"))
}

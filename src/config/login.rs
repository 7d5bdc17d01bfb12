//! Logs in to Vault as the settings say.

use super::client_settings::{ClientSettings, LoginMethod};
use crate::error::call::Error;
use crate::hashicorp::vault::client::Vault;

/// `vault` with the token of the login, or as it is if none is asked for.
pub(super) async fn log_in(vault: Vault, settings: &ClientSettings) -> Result<Vault, Error> {
    let Some(method) = settings.vault_login else { return Ok(vault) };
    let (role, mount) = (settings.vault_role.as_deref(), settings.vault_login_mount.as_deref());
    let lacks = |what| Error::invalid(format!("this login to Vault needs {what}"));
    let mut login = match method {
        LoginMethod::Token => return Ok(vault.with_token(vault.keep_token_renewed().await?)),
        LoginMethod::Cert => {
            let login =
                vault.cert_login().mount(mount.unwrap_or("cert")).role(role.unwrap_or_default());
            return Ok(vault.with_token(login.start().await?));
        }
        LoginMethod::Approle => {
            let role_id = settings
                .vault_role_id_file
                .as_ref()
                .ok_or_else(|| lacks("a file with the role ID (--vault-role-id-file)"))?;
            vault.login("approle").field_file("role_id", role_id)
        }
        LoginMethod::Jwt => {
            let jwt = settings
                .vault_jwt_file
                .as_ref()
                .ok_or_else(|| lacks("a file with the JWT (--vault-jwt-file)"))?;
            vault.jwt_login(role.unwrap_or_default(), jwt)
        }
        LoginMethod::Kubernetes => {
            vault.kubernetes_login(role.ok_or_else(|| lacks("a role (--vault-role)"))?)
        }
    };
    // A role may be bound to addresses instead of a secret ID.
    for (name, file) in
        [("secret_id", &settings.vault_secret_id_file), ("jwt", &settings.vault_jwt_file)]
    {
        if let Some(file) = file {
            login = login.field_file(name, file);
        }
    }
    if let Some(mount) = mount {
        login = login.mount(mount);
    }
    Ok(vault.with_token(login.start().await?))
}

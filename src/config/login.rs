//! Logs in to Vault as the settings say.

use std::num::NonZeroU64;

use super::client_settings::{ClientSettings, LoginMethod};
use crate::error::call::Error;
use crate::hashicorp::vault::client::Vault;
use crate::hashicorp::vault::kept_token::KeptToken;

pub(crate) struct LoggedIn {
    pub(crate) vault: Vault,
    /// How many calls its token is good for, if the login has said that they are limited.
    #[cfg_attr(not(feature = "commands"), expect(dead_code, reason = "only `renew` counts"))]
    pub(crate) uses: Option<NonZeroU64>,
}

/// `vault` with the token of the login, or as it is if none is asked for.
pub(crate) async fn log_in(vault: Vault, settings: &ClientSettings) -> Result<LoggedIn, Error> {
    check_login(settings)?;
    #[cfg(feature = "commands")]
    if let Some(line) = &settings.vault_token_command {
        let (token, uses) = super::token_command::keep_fetched(&vault, line).await?;
        return Ok(LoggedIn { vault: vault.with_token(token), uses });
    }
    let Some(method) = settings.vault_login else { return Ok(LoggedIn { vault, uses: None }) };
    let role = settings.vault_role.as_deref();
    let mount = settings.vault_login_mount.as_deref();
    let mut login = match method {
        LoginMethod::Token => {
            let vault = vault.with_token(vault.keep_token_renewed().await?);
            return Ok(LoggedIn { vault, uses: None });
        }
        LoginMethod::Cert => vault.cert_login().role(role.unwrap_or_default()),
        LoginMethod::Approle => vault.login("approle"),
        LoginMethod::Jwt => vault.login("jwt").role(role.unwrap_or_default()),
        LoginMethod::Kubernetes => vault.kubernetes_login(role.unwrap_or_default()),
    };
    let role_id = settings.vault_role_id_file.as_ref().filter(|_| method == LoginMethod::Approle);
    // A role may be bound to addresses instead of a secret ID.
    let secret_id = settings.vault_secret_id_file.as_ref();
    let jwt = settings.vault_jwt_file.as_ref();
    for (name, file) in [("role_id", role_id), ("secret_id", secret_id), ("jwt", jwt)] {
        if let Some(file) = file.filter(|_| method != LoginMethod::Cert) {
            login = login.field_file(name, file);
        }
    }
    if let Some(file) = secret_id.filter(|_| settings.keeps_token && method == LoginMethod::Approle)
    {
        login.kept = Some(KeptToken::beside(file));
    }
    if let Some(mount) = mount {
        login = login.mount(mount);
    }
    let (token, uses) = login.start_counted().await?;
    Ok(LoggedIn { vault: vault.with_token(token), uses })
}

/// Whether the method has all that it needs.
pub(crate) fn check_login(settings: &ClientSettings) -> Result<(), Error> {
    #[cfg(feature = "commands")]
    if settings.vault_token_command.is_some() && settings.vault_login.is_some() {
        return Err(Error::invalid("give `vault_login` or `vault_token_command`, not both"));
    }
    let lacking = match settings.vault_login {
        Some(LoginMethod::Approle) if settings.vault_role_id_file.is_none() => {
            "a file with the role ID (`vault_role_id_file`)"
        }
        Some(LoginMethod::Jwt) if settings.vault_jwt_file.is_none() => {
            "a file with the JWT (`vault_jwt_file`)"
        }
        Some(LoginMethod::Kubernetes) if settings.vault_role.is_none() => "a role (`vault_role`)",
        Some(_) | None => return Ok(()),
    };
    Err(Error::invalid(format!("this login to Vault needs {lacking}")))
}

//! Which type of key to make when the settings name none. The server must be able to load it.

use super::job::Issuing;
use crate::cli::host::nomad::{NomadAgent, is_agents_name, key_fault};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::vault::dialect::KeyType;
use crate::identity::certificate::Certificate;
use crate::identity::key_kind::KeyKind;
use crate::util::task::blocking;

pub(super) struct KeyChoice {
    /// `None` for a first certificate.
    in_use: Option<KeyType>,
    is_for_nomad: bool,
    /// The `tls_cipher_suites` of the Nomad agent that runs with these files.
    nomad_suites: Option<String>,
}

impl KeyChoice {
    pub(super) async fn new(issuing: &Issuing, in_use: Option<&Certificate>) -> Self {
        let cert = issuing.names.cert_in(&issuing.out);
        let asked = &issuing.asked;
        let mut names = asked.further_names().into_iter().chain([asked.common_name.clone()]);
        Self {
            in_use: in_use.and_then(KeyType::of),
            is_for_nomad: names.any(|name| is_agents_name(&name)),
            nomad_suites: blocking(move || NomadAgent::suites_for(&cert)).await,
        }
    }

    /// The type in use is known to load.
    pub(super) fn first(&self) -> KeyType {
        self.in_use.unwrap_or(KeyType::P256)
    }

    /// Whether to follow a role that demands another type.
    pub(super) fn allow(&self, wanted: KeyType) -> Result<(), Error> {
        // Nomad does not mind the size.
        let (kind, family) = match wanted {
            KeyType::P256 | KeyType::P384 | KeyType::P521 => (KeyKind::Ecdsa(256), "ECDSA"),
            KeyType::Rsa2048 | KeyType::Rsa3072 | KeyType::Rsa4096 => (KeyKind::Rsa(2048), "RSA"),
            KeyType::Ed25519 => (KeyKind::Ed25519, "Ed25519"),
        };
        let suites = self.nomad_suites.as_deref();
        let fault = key_fault(kind, suites).filter(|_| self.is_for_nomad || suites.is_some());
        let why = match fault {
            Some(finding) => finding.cause().to_owned(),
            None if wanted == KeyType::Ed25519 && self.in_use.is_some() => {
                "some servers cannot load one".into()
            }
            None => return Ok(()),
        };
        let why = format!("the role demands an {family} key, and {why}");
        let fix =
            "change the role's key_type. If the server can load that key, ask for it (--key-type)";
        Err(Error::new(ErrorKind::Rejected, why).with_fix(fix).unprocessed())
    }
}

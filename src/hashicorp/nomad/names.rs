//! The names that Nomad's RPC port has and takes.

use crate::error::finding::{Fault, Finding};
use crate::identity::certificate::Certificate;
use crate::tls::diagnosis::ServerRules;

/// The RPC port of a server in this region.
#[derive(Debug)]
pub(crate) struct RpcRules {
    pub(crate) region: String,
}

impl ServerRules for RpcRules {
    fn predicted_refusal(&self, ours: &Certificate) -> Option<Finding> {
        nomad_name_fault(ours, &self.region)
    }

    fn better_fix(&self, fault: Fault, theirs: Option<&Certificate>, name: &str) -> Option<String> {
        match fault {
            Fault::Unreachable => Some(PORT_ADVICE.into()),
            Fault::NameMismatch if name.ends_with(".nomad") => {
                let mut names = theirs?.dns_names().iter();
                let region =
                    names.find_map(|name| name.strip_prefix("server.")?.strip_suffix(".nomad"))?;
                Some(format!("set the region to {region} (`region`), or issue it for {name} too"))
            }
            _ => None,
        }
    }
}

/// Nomad's own rule for the RPC port, under `verify_server_hostname`.
pub(crate) fn nomad_name_fault(leaf: &Certificate, region: &str) -> Option<Finding> {
    let client = format!("client.{region}.nomad");
    let mut names: Vec<_> =
        leaf.common_name().into_iter().chain(leaf.dns_names().iter().map(String::as_str)).collect();
    names.dedup();
    let is_server =
        |name: &str| name.strip_prefix("server.").is_some_and(|rest| rest.ends_with(".nomad"));
    if names.iter().any(|name| *name == client || is_server(name)) {
        return None;
    }
    let hint = if names.iter().any(|name| name.starts_with("cli.")) {
        "; a `cli.` certificate is for the HTTP API only"
    } else {
        ""
    };
    let ours = match names.is_empty() {
        true => "has no name".into(),
        false => format!("is for [{}]", names.join(", ")),
    };
    let cause = format!(
        "Nomad's RPC port takes only {client} or server.<region>.nomad, and ours {ours}{hint}"
    );
    Some(Finding::critical(Fault::NomadName, cause, format!("use a certificate for {client}")))
}

pub(crate) const PORT_ADVICE: &str = "check that this port speaks this protocol over TLS (Nomad RPC \
    is 4647, and its HTTP API 4646), and that the server is not at its connection limit";

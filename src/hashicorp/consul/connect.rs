//! Consul Connect as the source of an identity, and its intentions.
//!
//! The agent renews a leaf only while somebody asks for it, so the leaf and the roots are each
//! followed by a blocking query.

use std::time::Duration;

use backon::Retryable;
use hyper::Method;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::client::Consul;
use super::dialect::Complaint;
use super::query::Query;
use super::types::ServiceHealth;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::watch::{Indexed, Watch};
use crate::hashicorp::wire::record;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::source::credentials::Credentials;
use crate::source::issued::{Issuer, keep_issued};
use crate::token::refusal::scrub;
use crate::util::backoff::Backoff;

impl Consul {
    /// Begins the Connect identity of `service`, which is its name and not its ID. This client's
    /// token needs `service:write` on it.
    ///
    /// ```no_run
    /// # async fn run(consul: freshtls::Consul) -> Result<(), freshtls::Error> {
    /// let web = consul.connect_identity("web").start().await?;
    /// let found = consul.connect_instances("db").await?;
    /// let db = freshtls::http::Client::builder(web.keyloader(), format!("https://{}:{}", found[0].host(), found[0].service.port))
    ///     .server_name(web.spiffe_id_of("db"))
    ///     .build()?;
    /// # Ok(()) }
    /// ```
    pub fn connect_identity(&self, service: &str) -> ConnectIdentityBuilder {
        ConnectIdentityBuilder {
            consul: self.clone(),
            service: service.into(),
            name: format!("connect-{service}"),
            sighup: false,
        }
    }

    /// The healthy instances of a service that take Connect connections: native ones and proxies.
    pub fn connect_instances(&self, service: &str) -> Query<Vec<ServiceHealth>> {
        Query::new(self, self.named(Method::GET, "health/connect", escape_name(service)))
            .param("passing", true)
    }
}

/// Sets up a [`ConnectIdentity`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectIdentityBuilder {
    consul: Consul,
    service: String,
    name: String,
    sighup: bool,
}

impl ConnectIdentityBuilder {
    /// The name in logs and metrics. Default: `connect-` and the service's name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Also asks the agent again on SIGHUP. See
    /// [`KeyloaderBuilder::reload_on_sighup`](crate::KeyloaderBuilder::reload_on_sighup).
    pub fn reload_on_sighup(self) -> Self {
        Self { sighup: true, ..self }
    }

    /// Gets the leaf and the roots, and follows both for as long as the keyloader exists. The key
    /// stays in memory. Through an outage the current leaf stays in use. Cancel safe.
    ///
    /// # Errors
    /// At once if Connect is off or the token is refused, and after about 30 s if Consul has no
    /// leaf to give, as while its CA is being set up.
    pub async fn start(self) -> Result<ConnectIdentity, Error> {
        let Self { consul, service, name, sighup } = self;
        let first = (|| fetch(&consul, &service))
            .retry(Backoff::patient_pauses().with_total_delay(Some(FIRST_FETCH_PATIENCE)))
            .sleep(tokio::time::sleep)
            .when(|error| {
                matches!(error.status(), Some(429 | 500 | 503))
                    && !matches!(error.kind(), ErrorKind::TokenDead | ErrorKind::TokenTooWeak)
                    && Complaint::of(error) != Some(Complaint::ConnectOff)
            })
            .await?;
        let agent = AgentIssuer {
            leaves: leaf_query(&consul, &service).watch(),
            roots: consul.query(ROOTS_PATH).watch(),
            consul: consul.clone(),
            service: service.clone(),
        };
        let keys = keep_issued(&name, first, agent, sighup).await?;
        Ok(ConnectIdentity { consul, service, keys })
    }
}

/// A service's identity in the mesh. Clones share it.
#[derive(Clone, Debug)]
pub struct ConnectIdentity {
    consul: Consul,
    service: String,
    keys: Keyloader,
}

impl ConnectIdentity {
    /// For clients of other services, and for this service's acceptor.
    pub fn keyloader(&self) -> &Keyloader {
        &self.keys
    }

    /// The server name to verify `service` as, where it is in our own datacenter and namespace.
    pub fn spiffe_id_of(&self, service: &str) -> String {
        let generation = self.keys.current();
        let own = generation.leaf().and_then(spiffe_id).unwrap_or_default();
        format!("{}/svc/{service}", own.rsplit_once("/svc/").map_or(own, |(scope, _)| scope))
    }

    /// Asks the agent whether the intentions let `client` connect to this service. A valid
    /// certificate is not authorisation, so ask for each connection or request. Cancel safe.
    ///
    /// Consul counts an intention with HTTP rules as a denial here.
    ///
    /// # Errors
    /// With [`ErrorKind::ClientUntrusted`] for a denial, and with another kind when the agent
    /// cannot be asked. Refuse the client in either case.
    pub async fn authorize(&self, client: &Certificate) -> Result<(), Error> {
        let refuse = |why: &str| {
            let message =
                format!("service \"{}\" refuses serial {}: {why}", self.service, client.serial());
            Err(Error::new(ErrorKind::ClientUntrusted, message))
        };
        let Some(id) = spiffe_id(client) else { return refuse("it has no SPIFFE ID") };
        let question = json!({"Target": self.service, "ClientCertURI": id, "ClientCertSerial": client.serial()});
        let request = self.consul.request(Method::POST, "agent/connect/authorize").json(&question);
        let answer: Authorization =
            request.repeatable().timeout(CALL_TIMEOUT).send().await?.json()?;
        if answer.authorized {
            return Ok(());
        }
        refuse(&format!(
            "Consul denies {id} ({}). Fix: add an intention, if it should get in",
            scrub(&answer.reason, None)
        ))
    }
}

struct AgentIssuer {
    consul: Consul,
    service: String,
    leaves: Watch<Indexed<LeafSerial>>,
    roots: Watch<Indexed<Roots>>,
}

impl Issuer for AgentIssuer {
    async fn fetch(&mut self, _: &Generation) -> Result<Credentials, Error> {
        fetch(&self.consul, &self.service).await
    }

    /// A failure counts too, so that the fetch after it can report the cause.
    async fn outdated(&mut self) {
        tokio::select! {
            _ = self.leaves.recv() => {}
            _ = self.roots.recv() => {}
        }
    }
}

async fn fetch(consul: &Consul, service: &str) -> Result<Credentials, Error> {
    // The leaf first, so that the roots are never older than it is.
    let leaf: Leaf = leaf_query(consul, service).await?;
    let roots: Roots = consul.query(ROOTS_PATH).await?;
    let mut credentials = Credentials::new()
        .certificate(leaf.chain, leaf.key)
        .crypto_provider(consul.keyloader().current().provider().clone());
    // Peers stay under a retired root until their own leaves are renewed.
    for root in roots.roots {
        credentials = credentials.ca(root.certificate);
    }
    Ok(credentials.origin(&format!("consul:connect/{service}")))
}

fn leaf_query<T: DeserializeOwned + Default>(consul: &Consul, service: &str) -> Query<T> {
    Query::new(consul, consul.named(Method::GET, "agent/connect/ca/leaf", escape_name(service)))
}

fn spiffe_id(certificate: &Certificate) -> Option<&str> {
    certificate.uris().iter().map(String::as_str).find(|uri| uri.starts_with("spiffe://"))
}

record! {
    struct Leaf {
        "CertPEM" chain: String,
        "PrivateKeyPEM" key: String,
    }

    struct LeafSerial {
        "SerialNumber" serial: String,
    }

    struct Roots {
        "Roots" roots: Vec<Root>,
    }

    struct Root {
        "RootCert" certificate: String,
    }

    struct Authorization {
        "Authorized" authorized: bool,
        "Reason" reason: String,
    }
}

const ROOTS_PATH: &str = "agent/connect/ca/roots";
const FIRST_FETCH_PATIENCE: Duration = Duration::from_secs(30);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

//! Consul Connect as the source of an identity.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use freshtls::consul::{ConnectIdentity, ServiceDefinition};
use freshtls::http::{Client, Request, Response};
use freshtls::tls::{Acceptor, Listener, Peer, Peers};
use freshtls::{Certificate, Error};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;

use super::*;

/// A Connect-native service that asks the intentions about each request.
struct Service {
    identity: ConnectIdentity,
    consul: Consul,
    /// The certificate of the latest client that it let in.
    latest: Arc<Mutex<Option<Certificate>>>,
}

impl Service {
    async fn start(agent: &ConsulAgent, name: &str) -> Self {
        let rules = format!(
            r#"service "{name}" {{ policy = "write" }} service_prefix "" {{ policy = "read" }}
            node_prefix "" {{ policy = "read" }}"#
        );
        let consul = agent.admin.with_token(token(&agent.create_token(&rules).await));
        let identity = consul.connect_identity(name).start().await.unwrap();
        let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let definition = ServiceDefinition::new(name).port(tcp.local_addr().unwrap().port());
        consul
            .register_service(&definition.field("Connect", json!({"Native": true})))
            .await
            .unwrap();
        let service = Self { identity, consul, latest: Arc::default() };
        let acceptor = Acceptor::new(service.identity.keyloader(), Peers::any()).alpn(["h2"]);
        tokio::spawn(serve(
            Listener::new(tcp, acceptor),
            service.identity.clone(),
            service.latest.clone(),
        ));
        service
    }

    async fn client_of(&self, name: &str) -> Client {
        let instance = eventually("it is in the catalog", async || {
            self.consul.connect_instances(name).await.unwrap().pop().ok_or("not yet")
        });
        let instance = instance.await;
        let url = format!("https://{}:{}", instance.host(), instance.service.port);
        let builder = Client::builder(self.identity.keyloader(), url);
        builder.server_name(self.identity.spiffe_id_of(name)).build().unwrap()
    }

    fn leaf(&self) -> Certificate {
        self.identity.keyloader().current().leaf().unwrap().clone()
    }
}

async fn serve(
    mut listener: Listener,
    identity: ConnectIdentity,
    latest: Arc<Mutex<Option<Certificate>>>,
) {
    loop {
        let (stream, _) = listener.accept().await;
        let Peer { certificate, .. } = stream.peer().clone();
        let (identity, latest) = (identity.clone(), latest.clone());
        let handler = hyper::service::service_fn(move |_: Request<Incoming>| {
            let (identity, latest, client) =
                (identity.clone(), latest.clone(), certificate.clone());
            async move {
                let mut response = Response::new(String::new());
                match identity.authorize(&client).await {
                    Ok(()) => *latest.lock().unwrap() = Some(client),
                    Err(error) => *response.body_mut() = format!("{:?}: {error}", error.kind()),
                }
                Ok::<_, Infallible>(response)
            }
        });
        let server = auto::Builder::new(TokioExecutor::new());
        tokio::spawn(server.serve_connection(TokioIo::new(stream), handler).into_owned());
    }
}

/// A write, so that no retry hides a dropped call. Returns why it was refused, or nothing.
async fn call(client: &Client) -> Result<String, Error> {
    let response = client.send(Request::post("/").body(String::new()).unwrap()).await?;
    Ok(String::from_utf8(response.into_body().bytes(4096).await?.into()).unwrap())
}

async fn allowed_call(client: Client) -> Result<(), Error> {
    call(&client).await.map(|refusal| assert_eq!(refusal, ""))
}

async fn with_connect(pki: &Pki) -> ConsulAgent {
    let config = ConsulConfig { extra: "connect { enabled = true }", ..ConsulConfig::default() };
    ConsulAgent::start_with(pki, config).await
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn two_services_call_each_other_across_a_ca_rotation_and_a_third_is_denied() {
    let pki = Pki::new();
    let agent = with_connect(&pki).await;
    for (source, destination) in [("web", "db"), ("db", "web")] {
        let intention =
            json!({"SourceName": source, "DestinationName": destination, "Action": "allow"});
        agent
            .admin
            .request(Method::POST, "connect/intentions")
            .json(&intention)
            .send()
            .await
            .unwrap();
    }
    let (web, db) = (Service::start(&agent, "web").await, Service::start(&agent, "db").await);
    let loads = [
        Load::start("db", &web.client_of("db").await, allowed_call),
        Load::start("web", &db.client_of("web").await, allowed_call),
    ];
    let before = [web.leaf(), db.leaf()];

    let key = rcgen::KeyPair::generate().unwrap().serialize_pem();
    let ca = json!({"Provider": "consul", "Config": {"PrivateKey": key, "LeafCertTTL": "72h"}});
    agent.put("connect/ca/configuration", ca).await;
    for (service, peer, old) in [(&web, &db, &before[0]), (&db, &web, &before[1])] {
        until("its peer sees a leaf of the new CA", async || {
            peer.latest.lock().unwrap().as_ref().is_some_and(|seen| seen.issuer() != old.issuer())
        })
        .await;
        let status = service.identity.keyloader().status();
        assert_eq!((status.generation().roots().count(), status.health().failures()), (2, 0));
        assert_eq!(status.generation().intermediates().len(), 1, "the new root, cross-signed");
        assert_eq!(status.generation().not_after(), service.leaf().not_after());
    }
    for load in loads {
        load.finish().await;
    }

    let stranger = Service::start(&agent, "stranger").await;
    let refusal = call(&stranger.client_of("db").await).await.unwrap();
    assert!(
        refusal.starts_with("ClientUntrusted") && refusal.contains("svc/stranger"),
        "{refusal}"
    );
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_mistake_is_explained_and_an_outage_keeps_the_leaf_and_lets_nobody_in() {
    let pki = Pki::new();
    let (mut agent, without) = tokio::join!(with_connect(&pki), ConsulAgent::start(&pki));
    let off = soon("the refusal", without.admin.connect_identity("web").start()).await;
    assert_says(&off.unwrap_err(), &["Connect must be enabled"]);
    let web = Service::start(&agent, "web").await;
    let others = soon("the refusal", web.consul.connect_identity("db").start()).await;
    fails_with(ErrorKind::TokenTooWeak, others);

    let (leaf, keys) = (web.leaf(), web.identity.keyloader());
    agent.process.kill();
    until("the outage shows", async || keys.status().health().last_error().is_some()).await;
    assert_eq!(web.leaf(), leaf);
    assert!(web.identity.authorize(&leaf).await.is_err());
    agent.restart().await;
    until("it has recovered", async || keys.status().health().last_error().is_none()).await;
}

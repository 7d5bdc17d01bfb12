//! A whole node agent. Certificates, tokens, leases and its registration keep themselves current,
//! so its loop has only the work. It may start before its servers do.
//!
//! `cargo run --example agent --features axum -- /etc/nomad.d role-id secret-id
//! database/creds/app consul/creds/web nomad/creds/agent`

use std::error::Error;
use std::time::Duration;

use axum::extract::ConnectInfo;
use axum::{Router, routing::get};
use freshtls::config::{Clients, Settings};
use freshtls::consul::{CheckDefinition, ServiceDefinition};
use freshtls::metrics::Collector;
use freshtls::tls::{Acceptor, Listener, Peer, Peers};
use freshtls::wait_for_server;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// How long each step of the start waits for its server.
const PATIENCE: Duration = Duration::from_secs(120);

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [config, role_id, secret_id, secret_path, consul_token_path, nomad_token_path] =
        &arguments[..]
    else {
        return Err(
            "usage: agent NOMAD_CONFIG ROLE_ID_FILE SECRET_ID_FILE SECRET_PATH CONSUL_TOKEN_PATH NOMAD_TOKEN_PATH"
                .into(),
        );
    };
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();

    // Three clients, each with the identity that Nomad's own config gives it.
    let settings = Settings::from_env().nomad_config(config)?.reload_on_sighup();
    let Clients { nomad, consul, vault, .. } = settings.clients().await?;

    let login =
        wait_for_server(PATIENCE, || vault.approle_login(role_id, secret_id).start()).await?;
    let vault = vault.with_token(login.clone());
    // A secret for the program itself, such as a database password.
    let mut secret = wait_for_server(PATIENCE, || vault.lease::<Value>(secret_path)).await?;
    println!("lease {}", secret.current().lease_id);
    let consul_token =
        wait_for_server(PATIENCE, || vault.lease_token(consul_token_path, "token")).await?;
    let consul = consul.with_token(consul_token.clone());
    let nomad_token =
        wait_for_server(PATIENCE, || vault.lease_token(nomad_token_path, "secret_id")).await?;
    let nomad = nomad.with_token(nomad_token.clone());

    let tcp = TcpListener::bind("127.0.0.1:0").await?;
    let port = tcp.local_addr()?.port();
    let id = format!("agent-{port}");
    let service = ServiceDefinition::new("agent")
        .id(&id)
        .port(port)
        .check(CheckDefinition::ttl(&id, Duration::from_secs(15)));
    let builder = consul.keep_registered(service).heartbeat();
    let registration = wait_for_server(PATIENCE, || builder.clone().start()).await?;
    // Only from here on, so that SIGTERM ends the waits above at once.
    let mut terminate = signal(SignalKind::terminate())?;

    let metrics = Collector::new()
        .keyloader(nomad.keyloader())
        .keyloader(consul.keyloader())
        .keyloader(vault.keyloader())
        .token(&login)
        .token(&consul_token)
        .token(&nomad_token)
        .lease(&secret)
        .registration(&registration);
    let routes =
        Router::new().route("/", get(greet)).route("/metrics", get(async move || metrics.text()));
    let acceptor = Acceptor::new(nomad.keyloader(), Peers::named(["client.global.nomad"]));
    let stop = CancellationToken::new();
    let server =
        tokio::spawn(Listener::new(tcp, acceptor).serve(routes, stop.clone().cancelled_owned()));
    println!("port {port}");

    let mut mode = consul.kv_get("agent/mode").watch();
    let mut api_key = vault.kv("secret").watch::<Value>("agent/api-key", Duration::from_secs(2));
    let mut events = nomad.events().topic("Job", "*").watch();
    loop {
        // An error is only news: each of these carries on by itself.
        tokio::select! {
            next = secret.changed() => println!("lease {}", next.lease_id),
            read = mode.recv() => match read {
                Ok(read) => {
                    let value = read.value.map(|pair| pair.value).unwrap_or_default();
                    println!("mode {}", String::from_utf8_lossy(&value));
                }
                Err(error) => eprintln!("{error}"),
            },
            read = api_key.recv() => match read {
                Ok(Some(key)) => println!("api key version {}", key.version),
                Ok(None) => println!("no api key"),
                Err(error) => eprintln!("{error}"),
            },
            batch = events.recv() => match batch {
                Ok(batch) => {
                    for event in batch.events {
                        println!("job {}", event.key);
                    }
                }
                Err(error) => eprintln!("{error}"),
            },
            _ = terminate.recv() => break,
        }
    }

    // Clients stop finding us before we stop answering them.
    let removed = registration.deregister().await;
    stop.cancel();
    server.await?;
    // Also if Consul is down.
    vault.log_out().await?;
    Ok(removed?)
}

async fn greet(ConnectInfo(peer): ConnectInfo<Peer>) -> String {
    format!("hello, {}", peer.certificate.serial())
}

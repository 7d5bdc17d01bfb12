//! An inbound route, against nginx verifying clients and passing their certificate on.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::aws_lc_rs::kx_group::X25519;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::clients::fixed_config;
use crate::measure::Chart;
use crate::proxy::{ROUNDS, cpu_under_load};
use crate::rig::{Build, Rig, Server, free_port};

pub(crate) async fn run(rig: &Rig, chart: &mut Chart) {
    let (cert, key, ca, backend) =
        (rig.server.cert(), rig.server.key(), rig.server.ca(), rig.plain_port);
    let port = free_port();
    let site = format!(
        "upstream up {{ server 127.0.0.1:{backend}; keepalive 64; keepalive_requests 100000000; }}
         server {{ listen 127.0.0.1:{port} ssl; ssl_protocols TLSv1.3; ssl_session_tickets off; ssl_verify_client on;
           ssl_certificate {cert:?}; ssl_certificate_key {key:?}; ssl_client_certificate {ca:?};
           location / {{ proxy_pass http://up; proxy_http_version 1.1; proxy_set_header Connection '';
             proxy_set_header Client-Cert $ssl_client_escaped_cert; }} }}"
    );
    let mut names = vec!["nginx"];
    let mut servers = vec![rig.nginx(port, &site).await];
    for build in Build::all() {
        let port = free_port();
        let listen = format!("https://127.0.0.1:{port}");
        let mut ours = build.proxy(&listen, &format!("http://127.0.0.1:{backend}"), &rig.server);
        names.push(build.name);
        servers.push(Server::start(ours.args(["--allow-peer", "any"]), port).await);
    }
    // This nginx has no post-quantum exchange, so neither server is offered one.
    let tls = TlsConnector::from(Arc::new(fixed_config(
        rig,
        CryptoProvider { kx_groups: vec![X25519], ..default_provider() },
    )));
    for (title, is_one_shot) in
        [("Inbound CPU: per request", false), ("Inbound CPU: per handshake", true)]
    {
        let measure = async |index: usize| {
            let connect = async || {
                let tcp = TcpStream::connect(("127.0.0.1", servers[index].port)).await.unwrap();
                tcp.set_nodelay(true).unwrap();
                tls.connect("localhost".try_into().unwrap(), tcp).await.unwrap()
            };
            cpu_under_load(&servers[index], is_one_shot, connect).await
        };
        chart.compare(title, &names, ROUNDS, measure).await;
    }
}

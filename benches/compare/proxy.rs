//! The proxy against nginx and haproxy, each with one worker and upstream keep-alive.

use std::process::Command;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::measure::{Chart, cpu_of, resident_mib};
use crate::rig::{Rig, Server, free_port};

const NAMES: [&str; 3] = ["nginx", "freshtls", "haproxy"];

async fn contenders(rig: &Rig) -> [Server; 3] {
    let (cert, key, ca, upstream) =
        (rig.client.cert(), rig.client.key(), rig.client.ca(), rig.port);
    let port = free_port();
    let site = format!(
        "upstream up {{ server 127.0.0.1:{upstream}; keepalive 64; keepalive_requests 100000000; }}
         server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass https://up; proxy_http_version 1.1;
           proxy_set_header Connection ''; proxy_ssl_protocols TLSv1.3; proxy_ssl_verify on; proxy_ssl_name localhost;
           proxy_ssl_certificate {cert:?}; proxy_ssl_certificate_key {key:?}; proxy_ssl_trusted_certificate {ca:?}; }} }}"
    );
    let nginx = rig.nginx(port, &site).await;
    let port = free_port();
    let pair = rig.file("pair.pem", &(rig.issued.chain_pem() + rig.issued.key_pem()));
    let config = format!(
        "global\n nbthread 1\n maxconn 4096\nlisten in\n mode http\n http-reuse always\n timeout connect 5s\n timeout client 1m\n \
         timeout server 1m\n bind 127.0.0.1:{port}\n server up 127.0.0.1:{upstream} ssl crt {pair:?} ca-file {ca:?}\n"
    );
    let haproxy = Server::start(
        Command::new("haproxy").arg("-f").arg(rig.file("haproxy.cfg", &config)),
        port,
    )
    .await;
    [nginx, rig.freshtls_proxy().await, haproxy]
}

pub(crate) async fn run(rig: &Rig, chart: &mut Chart) {
    let proxies = contenders(rig).await;
    println!(
        "\nProxy resident memory, with its workers: idle, and with 2,000 clients that are idle after a request"
    );
    for (name, proxy) in NAMES.iter().zip(&proxies) {
        idle_clients(proxy, 1).await;
        let idle = resident_mib(proxy.pid());
        let _clients = idle_clients(proxy, 2000).await;
        println!("  {name:<22} {idle:.1} and {:.1} MiB", resident_mib(proxy.pid()));
    }
    for (title, header) in [
        ("Proxy CPU: kept-alive clients", "Accept: */*"),
        ("Proxy CPU: one-shot clients", "Connection: close"),
    ] {
        chart
            .compare(title, &NAMES, 21, async |index| cpu_per_request(&proxies[index], header))
            .await;
    }

    let idle = rig.freshtls_proxy().await;
    idle_clients(&idle, 1).await;
    let (started, before) = (Instant::now(), cpu_of(idle.pid()));
    tokio::time::sleep(Duration::from_secs(10)).await;
    println!(
        "\nIdle proxy: {:.3}% of a core",
        (cpu_of(idle.pid()) - before).div_duration_f64(started.elapsed()) * 100.0
    );
}

fn cpu_per_request(proxy: &Server, header: &str) -> f64 {
    let before = cpu_of(proxy.pid());
    let url = format!("http://127.0.0.1:{}/", proxy.port);
    let output = Command::new("wrk")
        .args(["-t1", "-c16", "-d1s", "-H", header, &url])
        .output()
        .expect("scripts/bench installs wrk");
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
    let requests: f64 = report
        .split(" requests in")
        .next()
        .unwrap()
        .split_whitespace()
        .last()
        .unwrap()
        .parse()
        .unwrap();
    (cpu_of(proxy.pid()) - before).as_secs_f64() * 1e6 / requests
}

pub(crate) async fn idle_clients(proxy: &Server, count: usize) -> Vec<TcpStream> {
    let mut clients = Vec::new();
    for _ in 0..count {
        let mut client = TcpStream::connect(("127.0.0.1", proxy.port)).await.unwrap();
        client.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").await.unwrap();
        let mut response = Vec::with_capacity(512);
        while !response.ends_with(b":8300\"") {
            assert!(client.read_buf(&mut response).await.unwrap() > 0);
        }
        clients.push(client);
    }
    clients
}

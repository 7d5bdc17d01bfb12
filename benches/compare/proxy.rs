//! The proxy against nginx and haproxy, each with one worker and upstream keep-alive.

use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_util::either::Either;

use crate::measure::{CONCURRENCY, Chart, cpu_of, resident_mib};
use crate::rig::{Rig, Server, free_port, freshtls, socket_path};

const NAMES: [&str; 3] = ["nginx", "freshtls", "haproxy"];

/// nginx has no HTTP/2 towards its upstreams, so it always speaks HTTP/1.1 there.
async fn contenders(rig: &Rig, upstream: u16, on_unix: bool) -> [Server; 3] {
    let (cert, key, ca) = (rig.client.cert(), rig.client.key(), rig.client.ca());
    let address = |port| {
        if on_unix {
            format!("unix:{}", socket_path(port).display())
        } else {
            format!("127.0.0.1:{port}")
        }
    };
    let port = free_port();
    let listen = address(port);
    let site = format!(
        "upstream up {{ server 127.0.0.1:{upstream}; keepalive 64; keepalive_requests 100000000; }}
         server {{ listen {listen}; location / {{ proxy_pass https://up; proxy_http_version 1.1;
           proxy_set_header Connection ''; proxy_ssl_protocols TLSv1.3; proxy_ssl_verify on; proxy_ssl_name localhost;
           proxy_ssl_certificate {cert:?}; proxy_ssl_certificate_key {key:?}; proxy_ssl_trusted_certificate {ca:?}; }} }}"
    );
    let nginx = rig.nginx(port, &site).await;
    let port = free_port();
    let bind = address(port).replace("unix:", "unix@");
    let pair = rig.file("pair.pem", &(rig.issued.chain_pem() + rig.issued.key_pem()));
    let config = format!(
        "global\n nbthread 1\n maxconn 4096\nlisten in\n mode http\n http-reuse always\n timeout connect 5s\n timeout client 1m\n \
         timeout server 1m\n bind {bind}\n server up 127.0.0.1:{upstream} ssl alpn h2,http/1.1 crt {pair:?} ca-file {ca:?}\n"
    );
    let haproxy = Server::start(
        Command::new("haproxy").arg("-f").arg(rig.file("haproxy.cfg", &config)),
        port,
    )
    .await;
    let port = free_port();
    let ours = Server::start(
        &mut freshtls(&address(port), &format!("https://127.0.0.1:{upstream}"), &rig.client),
        port,
    )
    .await;
    [nginx, ours, haproxy]
}

pub(crate) async fn run(rig: &Rig, chart: &mut Chart) {
    let proxies = contenders(rig, rig.port, false).await;
    println!(
        "\nProxy resident memory, with its workers: idle, and with 2,000 clients that are idle after a request"
    );
    for (name, proxy) in NAMES.iter().zip(&proxies) {
        idle_clients(proxy, 1).await;
        let idle = resident_mib(proxy.pid());
        let _clients = idle_clients(proxy, 2000).await;
        println!("  {name:<22} {idle:.1} and {:.1} MiB", resident_mib(proxy.pid()));
    }
    for (name, upstream, on_unix) in [
        ("HTTP/1.1", rig.port, false),
        ("HTTP/2", rig.http2_port, false),
        ("HTTP/2 from a Unix socket", rig.http2_port, true),
    ] {
        let proxies = contenders(rig, upstream, on_unix).await;
        for (clients, is_one_shot) in [("kept-alive", false), ("one-shot", true)] {
            let title = format!("Proxy CPU to {name}: {clients} clients");
            chart
                .compare(&title, &NAMES, ROUNDS, async |index| {
                    cpu_per_request(&proxies[index], on_unix, is_one_shot).await
                })
                .await;
        }
    }
    for request in [GET, POST] {
        let proxy = rig.freshtls_proxy().await;
        let _clients = idle_after(&proxy, 10_000, request).await;
        println!(
            "\n10,000 idle clients after a {}: {:.0} MiB",
            request[..4].trim(),
            resident_mib(proxy.pid())
        );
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

async fn cpu_per_request(proxy: &Server, on_unix: bool, is_one_shot: bool) -> f64 {
    let connect = async || match on_unix {
        true => Either::Left(UnixStream::connect(socket_path(proxy.port)).await.unwrap()),
        false => Either::Right(TcpStream::connect(("127.0.0.1", proxy.port)).await.unwrap()),
    };
    cpu_under_load(proxy, is_one_shot, connect).await
}

/// The server's CPU microseconds for each request, from clients that keep it busy for half a second.
pub(crate) async fn cpu_under_load<S: AsyncRead + AsyncWrite + Unpin>(
    server: &Server,
    is_one_shot: bool,
    connect: impl AsyncFn() -> S,
) -> f64 {
    let (before, began) = (cpu_of(server.pid()), Instant::now());
    let client = async || {
        let (mut kept, mut requests) = (None, 0_u32);
        while began.elapsed() < Duration::from_millis(500) {
            let mut stream = match kept.take() {
                Some(stream) => stream,
                None => connect().await,
            };
            exchange(&mut stream, if is_one_shot { LAST_GET } else { GET }).await;
            if is_one_shot {
                let _ = stream.read_u8().await;
            }
            (kept, requests) = ((!is_one_shot).then_some(stream), requests + 1);
        }
        requests
    };
    let requests: u32 = join_all((0..CONCURRENCY).map(|_| client())).await.into_iter().sum();
    (cpu_of(server.pid()) - before).as_secs_f64() * 1e6 / f64::from(requests)
}

async fn exchange(stream: &mut (impl AsyncRead + AsyncWrite + Unpin), request: &str) {
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut response = Vec::with_capacity(512);
    while !response.ends_with(b":8300\"") {
        assert!(
            stream.read_buf(&mut response).await.unwrap() > 0,
            "{}",
            String::from_utf8_lossy(&response)
        );
    }
}

pub(crate) async fn idle_clients(proxy: &Server, count: usize) -> Vec<TcpStream> {
    idle_after(proxy, count, GET).await
}

async fn idle_after(proxy: &Server, count: usize, request: &str) -> Vec<TcpStream> {
    let mut clients = Vec::new();
    for _ in 0..count {
        let mut client = TcpStream::connect(("127.0.0.1", proxy.port)).await.unwrap();
        exchange(&mut client, request).await;
        clients.push(client);
    }
    clients
}

pub(crate) const ROUNDS: usize = 11;
const GET: &str = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
const LAST_GET: &str = "GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
const POST: &str = "POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}";

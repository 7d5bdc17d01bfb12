//! The proxy's CPU and memory, against nginx and haproxy.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_util::either::Either;

use crate::contenders::Route;
use crate::measure::{CONCURRENCY, Chart, cpu_of, quartiles_of_ratios, resident_mib};
use crate::rig::{Build, Rig, Server, socket_path};

pub(crate) async fn run(rig: &Rig, chart: &mut Chart) {
    memory(rig).await;
    for (name, route) in [
        ("HTTP/1.1", Route::to(rig.port)),
        ("HTTP/2", Route::to(rig.http2_port)),
        ("HTTP/2 from a Unix socket", Route { on_unix: true, ..Route::to(rig.http2_port) }),
    ] {
        let (names, proxies) = route.contenders(rig).await;
        for (clients, is_one_shot) in [("kept-alive", false), ("one-shot", true)] {
            let title = format!("Proxy CPU to {name}: {clients} clients");
            let measure = async |index: usize| {
                cpu_per_request(&proxies[index], route.on_unix, is_one_shot).await
            };
            let samples = chart.compare(&title, &names, ROUNDS, measure).await;
            let cheaper = usize::from(quartiles_of_ratios(&samples[1], &samples[0])[1] < 1.0);
            for (name, own) in names.iter().zip(&samples).skip(2) {
                let [_, ratio, _] = quartiles_of_ratios(own, &samples[cheaper]);
                println!("  {name} takes {ratio:.2} of {}, the cheaper peer", names[cheaper]);
            }
        }
    }
    tunnel(rig, chart).await;
    idle(rig).await;
}

/// The packaged build's profile has seen no tunnel.
async fn tunnel(rig: &Rig, chart: &mut Chart) {
    let route = Route::to(rig.port);
    let mut names = vec!["haproxy"];
    let mut proxies = vec![route.haproxy(rig, "tcp", "").await];
    for build in Build::all() {
        names.push(build.name);
        proxies.push(route.freshtls(rig, &build, "tls").await);
    }
    let measure = async |index: usize| cpu_per_request(&proxies[index], false, false).await;
    chart.compare("Tunnel CPU: kept-alive clients", &names, ROUNDS, measure).await;
}

async fn memory(rig: &Rig) {
    println!(
        "\nProxy resident memory, with its workers: idle, and with 2,000 clients that are idle after a request"
    );
    let (names, proxies) = Route::to(rig.port).contenders(rig).await;
    for (name, proxy) in names.iter().zip(&proxies) {
        idle_clients(proxy, 1).await;
        let idle = resident_mib(proxy.pid());
        let _clients = idle_clients(proxy, 2000).await;
        println!("  {name:<22} {idle:.1} and {:.1} MiB", resident_mib(proxy.pid()));
    }
}

async fn idle(rig: &Rig) {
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
    while !response.ends_with(BODY_END) {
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
pub(crate) const BODY_END: &[u8] = b":8300\"";
pub(crate) const GET: &str = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
const LAST_GET: &str = "GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
const POST: &str = "POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}";

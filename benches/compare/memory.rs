//! What the proxy holds for downloads that nobody reads, and for a large CRL.

use std::time::Duration;

use freshtls::Timestamp;
use freshtls::testing::{CertDir, Leaf};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

use crate::contenders::Route;
use crate::measure::{resident_mib, status_mib};
use crate::proxy::GET;
use crate::rig::{Build, Rig, Server, free_port};

pub(crate) async fn run(rig: &Rig) {
    for (protocol, upstream) in [("HTTP/2", rig.http2_port), ("HTTP/1.1", rig.port)] {
        for count in [750, 3000] {
            println!("\nProxy resident memory with {count} stalled downloads over {protocol}");
            let (names, proxies) = Route::to(upstream).contenders(rig).await;
            for (name, proxy) in names.iter().zip(proxies) {
                let mut clients = Vec::new();
                for _ in 0..count {
                    match timeout(Duration::from_secs(5), stalled_download(proxy.port)).await {
                        Ok(client) => clients.push(client),
                        Err(_) => break,
                    }
                }
                if clients.len() < count {
                    println!("  {name:<22} stops answering after {}", clients.len());
                    continue;
                }
                sleep(Duration::from_secs(3)).await;
                let held = resident_mib(proxy.pid());
                let cut = clients.iter().filter(|it| it.take_error().unwrap().is_some()).count();
                drop(clients);
                sleep(Duration::from_secs(1)).await;
                let left = resident_mib(proxy.pid());
                println!("  {name:<22} {held:.0} MiB, and {left:.0} afterwards; {cut} were cut");
            }
        }
    }
    replaced_crl(rig).await;
}

async fn stalled_download(port: u16) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    // Small segments keep the kernel's buffers from taking gigabytes.
    socket2::SockRef::from(&socket).set_tcp_mss(1460).unwrap();
    socket.set_recv_buffer_size(16 << 10).unwrap();
    let mut client = socket.connect(([127, 0, 0, 1], port).into()).await.unwrap();
    client.write_all(GET.replace("/ ", "/large ").as_bytes()).await.unwrap();
    let mut status = [0; 12];
    client.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    client
}

async fn replaced_crl(rig: &Rig) {
    println!("\nProxy peak memory with a CRL of 100,000 entries that is replaced 50 times");
    let revoked = rig.ca.issue(Leaf::client());
    let revoked = vec![&revoked; 100_000];
    let next_update = Timestamp::from_unix(Timestamp::now().unix() + 3600);
    let path = rig.server.path().join("crl.pem");
    for build in Build::all() {
        CertDir::replace(&path, rig.ca.crl(&revoked, next_update));
        let port = free_port();
        let mut command = build.proxy(&format!("127.0.0.1:{port}"), &rig.url(), &rig.client);
        let proxy = Server::start(command.arg("--crl").arg(&path), port).await;
        for _ in 0..50 {
            CertDir::replace(&path, rig.ca.crl(&revoked, next_update));
            sleep(Duration::from_millis(300)).await;
        }
        println!("  {:<22} {:.0} MiB", build.name, status_mib(proxy.pid(), "VmHWM:"));
    }
}

//! 1,000 callers arrive at once at a proxy that 16 have kept busy, in front of an HTTP/1.1 server.

use std::io;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use crate::contenders::Route;
use crate::measure::{CONCURRENCY, quantile};
use crate::proxy::{BODY_END, GET};
use crate::rig::{Build, Rig, Server};

pub(crate) async fn run(rig: &Rig) {
    println!("\nThe throughput of 1,000 new callers over 3 s, against that of 16");
    let route = Route::to(rig.port);
    measure("nginx", async || route.nginx(rig, "").await).await;
    measure("nginx, max_conns=64", async || route.nginx(rig, "max_conns=64").await).await;
    measure("haproxy", async || route.haproxy(rig, "http", "").await).await;
    measure("haproxy, maxconn 64", async || route.haproxy(rig, "http", "maxconn 64").await).await;
    for build in Build::all() {
        measure(build.name, async || route.freshtls(rig, &build, "https").await).await;
    }
}

/// Each round has a new process, since the last one's connections would soften the burst.
async fn measure(name: &str, start: impl AsyncFn() -> Server) {
    let mut ratios = Vec::new();
    let mut all = Tally::default();
    for _ in 0..5 {
        let proxy = start().await;
        load(&proxy, CONCURRENCY, Duration::from_millis(300)).await;
        let calm = load(&proxy, CONCURRENCY, Duration::from_secs(1)).await;
        let burst = load(&proxy, 1000, Duration::from_secs(3)).await;
        ratios.push(f64::from(burst.served) / 3.0 / f64::from(calm.served));
        all.add(burst);
    }
    let [low, middle, high] = [0.0, 0.5, 1.0].map(|part| quantile(ratios.clone(), part));
    let failed = f64::from(all.failed) * 100.0 / f64::from(all.served + all.failed);
    println!("  {name:<22} {middle:.2}  (from {low:.2} to {high:.2}; {failed:.1}% failed)");
}

#[derive(Clone, Copy, Default)]
struct Tally {
    served: u32,
    failed: u32,
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.served += other.served;
        self.failed += other.failed;
    }
}

async fn load(proxy: &Server, callers: usize, span: Duration) -> Tally {
    let end = Instant::now() + span;
    let port = proxy.port;
    let caller = move || async move {
        let mut tally = Tally::default();
        while timeout_at(end, keep_calling(port, &mut tally)).await.is_ok() {
            tally.failed += 1;
        }
        tally
    };
    let mut all = Tally::default();
    for tally in join_all((0..callers).map(|_| tokio::spawn(caller()))).await {
        all.add(tally.unwrap());
    }
    all
}

/// Returns when the connection fails.
async fn keep_calling(port: u16, tally: &mut Tally) -> io::Result<()> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
    let mut response = Vec::with_capacity(512);
    loop {
        stream.write_all(GET.as_bytes()).await?;
        response.clear();
        while !response.ends_with(BODY_END) && !response.ends_with(b"</html>\r\n") {
            if stream.read_buf(&mut response).await? == 0 {
                return Ok(());
            }
        }
        if response.starts_with(b"HTTP/1.1 200") {
            tally.served += 1;
        } else {
            tally.failed += 1;
        }
    }
}

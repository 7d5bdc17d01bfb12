//! Peers that go silent, names that move, and nodes that cannot serve.

mod failover;
mod silence;

use std::net::SocketAddr;
use std::time::Duration;

use freshtls::proxy::{Proxy, Route};

/// Serves the route until the test ends, and returns its address.
async fn serve(route: Route) -> SocketAddr {
    let proxy = Proxy::bind([route]).await.unwrap();
    let listen = proxy.monitor().routes().remove(0).listen;
    tokio::spawn(proxy.serve(std::future::pending(), Duration::ZERO));
    listen.rsplit('/').next().unwrap().parse().unwrap()
}

/// The status and the body of a plain request.
async fn ask(route: SocketAddr, method: &str, path: &str) -> (u16, String) {
    let mut curl = tokio::process::Command::new("curl");
    curl.args(["--silent", "--noproxy", "*", "--write-out", "%{http_code}", "--request", method]);
    let output = curl.arg(format!("http://{route}{path}")).kill_on_drop(true).output().await;
    let mut body = String::from_utf8(output.unwrap().stdout).unwrap();
    (body.split_off(body.len() - 3).parse().unwrap(), body)
}

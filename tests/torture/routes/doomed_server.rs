//! A server that is revoked or expires, while busy clients reach it by requests and by a tunnel.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::time::Duration;

use freshtls::testing::Issued;
use futures_util::future::join_all;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::site::{DOOMED_ROUTES, Site};
use crate::oracle::Violation;

/// The server presents `served` until `withdraw` has ended the trust in it. No request that begins
/// once `is_withdrawn` holds may reach it.
pub(super) async fn judge_withdrawal(
    site: &Site,
    served: &Issued,
    withdraw: impl Future<Output = ()>,
    is_withdrawn: impl Fn() -> bool,
) {
    let server = &site.layout.doomed;
    server.reconfigure(served, &site.ca.root_pem());
    server.restart();
    server.take_seen();
    let call = async |(route, _): (&str, &str)| {
        let socket = site.layout.dir.path().join(route);
        let mut connection = None;
        let mut late_calls = 0;
        while late_calls < 3 {
            let is_late = is_withdrawn();
            late_calls += u32::from(is_late);
            let target = format!("/{route}/{}", if is_late { "late" } else { "early" });
            connection = send(connection, &socket, &target).await.ok();
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let operator = async {
        let targets = || BTreeSet::from_iter(server.seen().into_iter().map(|seen| seen.target));
        site.until("both clients", || targets().len() >= 2 || is_withdrawn()).await;
        withdraw.await;
    };
    tokio::join!(join_all(DOOMED_ROUTES.map(call)), operator);
    for seen in server.take_seen() {
        if seen.target.ends_with("late") {
            site.oracle.report_in(&seen.target, Violation::Admitted, "it reached the server");
        } else {
            site.count("calls to a server before its withdrawal");
        }
    }
}

/// Returns the connection, if it is good for another request.
async fn send(
    kept: Option<BufReader<UnixStream>>,
    socket: &Path,
    target: &str,
) -> io::Result<BufReader<UnixStream>> {
    let mut connection = match kept {
        Some(kept) => kept,
        None => BufReader::new(UnixStream::connect(socket).await?),
    };
    connection.write_all(format!("GET {target} HTTP/1.1\r\nHost: a\r\n\r\n").as_bytes()).await?;
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && connection.read_line(&mut head).await? > 0 {}
    if head.starts_with("HTTP/1.1 204") { Ok(connection) } else { Err(io::Error::other(head)) }
}

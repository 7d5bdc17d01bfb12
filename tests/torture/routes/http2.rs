//! An HTTP/2 client of the inbound route. Its clones share one connection, as the clients behind a
//! load balancer do. It sends a request again only if the protocol says that it was not processed.

use std::sync::Arc;

use bytes::Bytes;
use freshtls::testing::Issued;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Reason, SendStream};
use tokio::sync::Mutex;

use super::request::{Failure, Reply, Request};
use super::run::SENT_AGAIN_HTTP2;
use super::site::Site;

#[derive(Clone, Default)]
pub(super) struct Http2Client {
    kept: Arc<Mutex<Option<Connection>>>,
}

struct Connection {
    sender: SendRequest<Bytes>,
    credentials: Arc<Issued>,
}

/// Dropping it cancels the request.
type Stream = (ResponseFuture, SendStream<Bytes>);

impl Http2Client {
    pub(super) async fn send(
        &self,
        site: &Site,
        credentials: &Arc<Issued>,
        request: &Request,
    ) -> Result<Reply, Failure> {
        let response = loop {
            let (response, _upload) = self.open(site, credentials, request).await?;
            match response.await {
                Err(error) if was_not_processed(&error) => site.count(SENT_AGAIN_HTTP2),
                outcome => break outcome?,
            }
        };
        let status = response.status().as_u16();
        let mut download = response.into_body();
        let mut body = Vec::new();
        while let Some(chunk) = download.data().await {
            let chunk = chunk?;
            download.flow_control().release_capacity(chunk.len())?;
            body.extend(chunk);
        }
        Ok(Reply { status, body: String::from_utf8(body)? })
    }

    /// Sends the request and reads nothing, until it is dropped.
    pub(super) async fn stall(&self, site: &Site, request: &Request) -> Result<(), Failure> {
        let _stream = self.open(site, &site.credentials(), request).await?;
        std::future::pending().await
    }

    /// The resets follow the requests so closely that the proxy reads them together.
    pub(super) async fn cancel_at_once(
        &self,
        site: &Site,
        request: &Request,
        count: usize,
    ) -> Result<(), Failure> {
        let mut streams = Vec::new();
        for _ in 0..count {
            streams.push(self.open(site, &site.credentials(), request).await?);
        }
        for (_, upload) in &mut streams {
            upload.send_reset(Reason::CANCEL);
        }
        Ok(())
    }

    pub(super) async fn close(&self) {
        self.kept.lock().await.take();
    }

    async fn open(
        &self,
        site: &Site,
        credentials: &Arc<Issued>,
        request: &Request,
    ) -> Result<Stream, Failure> {
        let mut kept = self.kept.lock().await;
        // This fails before anything is sent if the proxy has said that it is going away.
        if let Some(connection) = &*kept
            && Arc::ptr_eq(&connection.credentials, credentials)
            && let Ok(stream) = begin(connection.sender.clone(), request)
        {
            return Ok(stream);
        }
        let tls = site.dial_inbound(credentials, "h2").await?;
        // Generous, so that it is never this end that gives up on the connection.
        let (sender, connection) = h2::client::Builder::new()
            .initial_connection_window_size(1 << 28)
            .max_concurrent_reset_streams(1000)
            .max_local_error_reset_streams(None)
            .handshake(tls)
            .await?;
        *kept = Some(Connection { sender: sender.clone(), credentials: credentials.clone() });
        let stream = begin(sender, request);
        tokio::spawn(connection);
        Ok(stream?)
    }
}

fn begin(mut sender: SendRequest<Bytes>, request: &Request) -> Result<Stream, h2::Error> {
    let mut head = hyper::Request::builder()
        .method(request.method())
        .uri(format!("https://localhost{}", request.path))
        .header("cookie", &request.cookie[..]);
    if request.length > 0 {
        head = head.header("content-length", request.length);
    }
    let (response, mut upload) =
        sender.send_request(head.body(()).unwrap(), request.length == 0)?;
    if request.length > 0 {
        // If the stream has failed already, the response says how.
        let _ = upload.send_data(vec![b'x'; request.sent].into(), request.sent == request.length);
    }
    Ok((response, upload))
}

/// An orderly GOAWAY fails only the streams above the last one that it promises to answer.
fn was_not_processed(error: &h2::Error) -> bool {
    let is_orderly = error.is_go_away() && error.reason() == Some(Reason::NO_ERROR);
    error.is_remote() && (is_orderly || error.reason() == Some(Reason::REFUSED_STREAM))
}

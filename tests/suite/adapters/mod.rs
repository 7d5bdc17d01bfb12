//! Each adapter shows its peer the new serial after a rotation, and fails no call.

#[cfg(feature = "axum")]
mod axum;
mod live_config;
mod per_generation;
#[cfg(feature = "reqwest")]
mod reqwest;
#[cfg(feature = "tonic")]
mod tonic;

#[cfg(any(feature = "axum", feature = "tonic"))]
mod listening {
    use std::net::SocketAddr;
    use std::sync::Arc;

    use freshtls::tls::{Listener, live_config};
    use tokio::net::{TcpListener, TcpStream};

    use crate::ends::End;
    use crate::support::{serial_of, soon};

    pub(super) async fn listen(server: &End) -> (Listener, SocketAddr) {
        let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = tcp.local_addr().unwrap();
        (Listener::new(tcp, server.acceptor().alpn(["h2", "http/1.1"])), address)
    }

    /// The serial that a new connection is shown.
    pub(super) async fn served(address: SocketAddr, client: &End) -> String {
        let config = Arc::new(live_config(&client.keys, None).unwrap());
        let tcp = TcpStream::connect(address).await.unwrap();
        let connect = tokio_rustls::TlsConnector::from(config).connect(address.ip().into(), tcp);
        serial_of(&soon(connect).await.unwrap().get_ref().1.peer_certificates().unwrap()[0])
    }
}

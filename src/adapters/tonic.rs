use std::convert::Infallible;

use futures_util::{Stream, stream};
use tokio::net::TcpStream;
use tonic::transport::server::Connected;

use crate::tls::listener::Listener;
use crate::tls::server_stream::{Peer, ServerStream};

impl Listener {
    /// The verified connections, for tonic's `serve_with_incoming`. Give the acceptor the ALPN
    /// protocol `h2`. tonic retires connections only by `max_connection_age`;
    /// [`serve`](Self::serve) does it at each rotation.
    pub fn incoming(
        self,
    ) -> impl Stream<Item = Result<ServerStream<TcpStream>, Infallible>> + Send {
        stream::unfold(self, |mut listener| async move {
            Some((Ok(listener.accept().await.0), listener))
        })
    }
}

/// Puts the [`Peer`] into each request's extensions.
impl<S> Connected for ServerStream<S> {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer().clone()
    }
}

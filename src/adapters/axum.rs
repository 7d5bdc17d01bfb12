use std::io;
use std::net::SocketAddr;

use axum::extract::ConnectInfo;
use axum::extract::connect_info::Connected;
use axum::http::Extensions;
use axum::serve::IncomingStream;
use tokio::net::TcpStream;

use crate::tls::listener::Listener;
use crate::tls::server_stream::{Peer, ServerStream};

/// For `axum::serve`, which cannot retire single connections gracefully; [`Listener::serve`] can.
impl axum::serve::Listener for Listener {
    type Io = ServerStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        Self::accept(self).await
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Self::local_addr(self)
    }
}

/// For `into_make_service_with_connect_info::<Peer>()`.
impl Connected<IncomingStream<'_, Listener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, Listener>) -> Self {
        stream.io().peer().clone()
    }
}

pub(super) fn add_connect_info(extensions: &mut Extensions, peer: &Peer) {
    extensions.insert(ConnectInfo(peer.clone()));
    if let Some(address) = peer.address {
        extensions.insert(ConnectInfo(address));
    }
}

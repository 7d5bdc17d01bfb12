//! Opens a TLS connection to one server, with the certificate that it is given.

use std::sync::{Arc, Weak};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::address::Address;
use super::options::Options;
use super::tcp::connect_tcp;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::identity::generation::Generation;
use crate::tls::connector::Connector;
use crate::tls::stream::{ClientStream, Observer};

/// How a client begins TLS with each of its servers.
pub(crate) struct TlsSettings {
    pub(crate) connector: Connector,
    /// `None` verifies each server as its host.
    pub(crate) server_name: Option<String>,
    /// Sent in the clear before the handshake.
    pub(crate) preamble: &'static [u8],
}

pub(super) struct Handshaker {
    pub(super) address: Address,
    pub(super) options: Arc<Options>,
    pub(super) tls: Arc<TlsSettings>,
}

impl Handshaker {
    /// `only_protocol` replaces the client's ALPN protocols.
    pub(super) async fn connect(
        &self,
        generation: Arc<Generation>,
        only_protocol: Option<&str>,
        observer: Weak<dyn Observer>,
    ) -> Result<ClientStream<TcpStream>, Error> {
        let mut tcp = connect_tcp(&self.address, &self.options).await?;
        tcp.write_all(self.tls.preamble).await.map_err(|error| {
            Error::new(ErrorKind::ConnectionLost, format!("the connection was lost: {error}"))
                .unprocessed()
        })?;
        let name = self.tls.server_name.as_deref().unwrap_or(self.address.host());
        let narrowed = only_protocol.map(|protocol| self.tls.connector.clone().alpn([protocol]));
        let connector = narrowed.as_ref().unwrap_or(&self.tls.connector);
        connector.connect_as(generation, Some(observer), name, tcp).await
    }
}

//! SPIFFE IDs, roots that expire, TLS 1.2, and key exchanges.

use std::sync::Arc;

use freshtls::testing::{Authority, Leaf};
use freshtls::tls::{Acceptor, Connector, Peers};
use freshtls::{ErrorKind, Files, Keyloader, Timestamp};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{HandshakeKind, NamedGroup, ProtocolVersion, RootCertStore, ServerConfig};

use crate::ends::{End, Handshake, from_now};
use crate::support::*;

const ID: &str = "spiffe://example.org/api";

#[tokio::test]
async fn a_spiffe_id_needs_the_same_id_a_trusted_chain_and_no_revocation() {
    let ca = Authority::new("root");
    let server = End::new(&ca, Leaf::new(ID)).await;
    let client = End::with_crl(&ca, Leaf::client()).await;
    let acceptor = server.acceptor();
    Handshake::with(&acceptor, &client, ID).await.works();
    let other = "spiffe://example.org/ap";
    Handshake::with(&acceptor, &client, other).await.client_refuses("but not for");

    let stranger = End::new(&Authority::new("stranger"), Leaf::new(ID)).await;
    Handshake::with(&stranger.acceptor(), &client, ID).await.client_refuses("is not in this file");

    client.set_crl(&ca.crl(&[&server.first], from_now(3600))).await;
    Handshake::with(&acceptor, &client, ID).await.client_refuses("revocation list");
}

#[tokio::test]
async fn a_root_that_expires_while_loaded_is_refused_at_both_ends() {
    let lasting = Authority::new("lasting");
    let (server, client) = End::pair(&lasting).await;
    let expiry = from_now(6);
    let brief = Authority::expiring("brief", expiry);
    let (brief_server, brief_client) = End::pair(&brief).await;
    let ends = [&server, &client, &brief_server, &brief_client];
    let both = [&lasting, &brief];
    futures_util::future::join_all(ends.map(|end| end.trust(&both))).await;
    let (open, _theirs) = Handshake::between(&server, &brief_client).await.works();
    Handshake::between(&brief_server, &client).await.works();

    soon(open.retired()).await;
    until("the root has expired", || Timestamp::now() > expiry).await;
    Handshake::between(&server, &brief_client).await.server_refuses("expired");
    Handshake::between(&brief_server, &client).await.client_refuses("expired");
    Handshake::between(&server, &client).await.works();
}

#[tokio::test]
async fn a_tls_1_2_server_accepts_our_certificate_or_its_refusal_is_explained() {
    let ca = Authority::new("root");
    let (served, client) = (ca.issue(Leaf::server()), End::new(&ca, Leaf::client()).await);
    let der = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
    let attempt = async |trusted: &Authority| {
        let provider = Arc::new(provider());
        let mut roots = RootCertStore::empty();
        roots.add(der(trusted.pem())).unwrap();
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let key = PrivateKeyDer::from_pem_slice(served.key_pem().as_bytes()).unwrap();
        let config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS12])
            .unwrap()
            .with_client_cert_verifier(verifier.build().unwrap())
            .with_single_cert(vec![der(served.leaf_pem())], key)
            .unwrap();
        let ((near, far), connector) = (tokio::io::duplex(1 << 16), Connector::new(&client.keys));
        let accept = tokio_rustls::TlsAcceptor::from(Arc::new(config)).accept(far);
        tokio::join!(accept, connector.connect("localhost", near))
    };
    let (theirs, ours) = soon(attempt(&ca)).await;
    let (theirs, _ours) = (theirs.unwrap(), ours.unwrap());
    let session = theirs.get_ref().1;
    assert_eq!(session.protocol_version(), Some(ProtocolVersion::TLSv1_2));
    assert_eq!(serial_of(&session.peer_certificates().unwrap()[0]), client.first.serial());

    let error = soon(attempt(&Authority::new("stranger"))).await.1.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::CertificateRefused, "{error}");
    assert!(error.to_string().contains(client.first.serial()), "{error}");
}

#[tokio::test]
async fn old_and_post_quantum_servers_need_no_second_hello() {
    let ca = Authority::new("root");
    let (served, client) = (ca.issue(Leaf::server()), End::new(&ca, Leaf::client()).await);
    let hybrid = cfg!(feature = "aws-lc-rs").then_some(NamedGroup::X25519MLKEM768);
    for group in [NamedGroup::X25519].into_iter().chain(hybrid) {
        let mut provider = provider();
        provider.kx_groups.retain(|known| known.name() == group);
        let key = PrivateKeyDer::from_pem_slice(served.key_pem().as_bytes()).unwrap();
        let config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![served.certificate().der().clone()], key)
            .unwrap();
        let ((near, far), connector) = (tokio::io::duplex(1 << 16), Connector::new(&client.keys));
        let accept = tokio_rustls::TlsAcceptor::from(Arc::new(config)).accept(far);
        let both = async { tokio::join!(accept, connector.connect("localhost", near)) };
        let (theirs, _ours) = soon(both).await;
        let kind = theirs.unwrap().get_ref().1.handshake_kind();
        assert_eq!(kind, Some(HandshakeKind::Full), "{group:?}");
    }
}

#[tokio::test]
async fn a_leaf_in_the_ca_file_vouches_for_itself_and_for_nobody_else() {
    let ca = Authority::new("root");
    let (pinned, sibling) =
        (End::new(&ca, Leaf::server()).await, End::new(&ca, Leaf::server()).await);
    let client = End::with_crl(&ca, Leaf::client()).await;
    client.dir.set_ca(pinned.first.leaf_pem());
    client.keys.reload().await.unwrap();
    Handshake::between(&pinned, &client).await.works();
    Handshake::with(&pinned.acceptor(), &client, "other.test").await.client_refuses("but not for");
    Handshake::between(&sibling, &client).await.client_refuses("is not in this file");
    client.set_crl(&ca.crl(&[&pinned.first], from_now(3600))).await;
    Handshake::between(&pinned, &client).await.client_refuses("revocation list");
}

#[tokio::test]
async fn the_last_second_of_a_leaf_and_of_a_root_counts() {
    let mut is_shown = false;
    // Only a handshake that ends within that second shows anything.
    for _ in 0..5 {
        let end = from_now(2);
        let ca = Authority::expiring("brief", end);
        let server = End::new(&ca, Leaf::server().valid(from_now(-60), end)).await;
        let client = End::new(&ca, Leaf::client().valid(from_now(-60), end)).await;
        until("the last second has begun", || Timestamp::now() >= end).await;
        let loaded = Keyloader::builder(client.dir.files()).start().await;
        let handshake = Handshake::between(&server, &client).await;
        if Timestamp::now() > end {
            continue;
        }
        loaded.unwrap();
        handshake.works();
        until("it is over", || Timestamp::now() > end).await;
        Handshake::between(&server, &client).await.client_refuses("has expired");
        is_shown = true;
        break;
    }
    assert!(is_shown);
}

#[tokio::test]
async fn a_client_with_no_names_is_not_given_an_empty_list() {
    let ca = Authority::new("root");
    let server = End::new(&ca, Leaf::server()).await;
    let client = End::new(&ca, Leaf::client()).await;
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::default();
    params.distinguished_name = rcgen::DistinguishedName::new();
    params.is_ca = rcgen::IsCa::ExplicitNoCa;
    let mut root = rcgen::CertificateParams::default();
    root.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let root = rcgen::CertifiedIssuer::self_signed(root, rcgen::KeyPair::generate().unwrap());
    let root = root.unwrap();
    let [cert_file, key_file, ca_file] =
        ["bare.pem", "bare.key", "bare-ca.pem"].map(|name| client.dir.path().join(name));
    std::fs::write(&cert_file, params.signed_by(&key, &root).unwrap().pem()).unwrap();
    std::fs::write(&key_file, key.serialize_pem()).unwrap();
    std::fs::write(&ca_file, ca.pem()).unwrap();
    let keys = Keyloader::builder(Files::new(cert_file, key_file, ca_file)).start().await.unwrap();
    server.dir.set_ca(&root.pem());
    server.keys.reload().await.unwrap();

    let acceptor = Acceptor::new(&server.keys, Peers::named(["web"]));
    let (near, far) = tokio::io::duplex(1 << 16);
    let connector = Connector::new(&keys);
    let both = async { tokio::join!(acceptor.accept(far), connector.connect("localhost", near)) };
    let text = soon(both).await.0.unwrap_err().to_string();
    assert!(text.contains("has no subject alternative name"), "{text}");
    assert!(!text.contains("[]") && !text.contains("(,"), "{text}");
}

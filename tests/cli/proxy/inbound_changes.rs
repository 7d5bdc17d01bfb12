//! What the open connections of an inbound route notice of a change.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use freshtls::testing::{CertDir, Leaf, Speaks};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustix::process::Signal;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::inbound_rig::{ANY, Inbound, OK, revoke, shake_hands};
use super::rig::{Proxy, Rig, TCP};
use super::wire::{Wire, get, post, soon};
use crate::support::{after, until};

#[tokio::test]
async fn kept_alive_clients_lose_no_post_to_a_new_certificate_list_or_ca_or_to_a_stop() {
    let inbound = Arc::new(Inbound::start("https", &ANY).await);
    let backend = inbound.clone();
    tokio::spawn(async move {
        loop {
            let mut wire = backend.accept().await;
            tokio::spawn(async move {
                while wire.is_spoken_to().await {
                    wire.message().await;
                    wire.send(OK).await;
                }
            });
        }
    });
    let (rig, told) = (&inbound.rig, AtomicUsize::new(0));
    // It connects again only when it is told to, so any other close fails it.
    let client = async || {
        for _ in 0..=CHANGES {
            let mut wire = inbound.client().await;
            wire.ask(&post("/", "first")).await.is(200, "");
            told.fetch_add(1, SeqCst);
            while wire.ask(&post("/", "x")).await.header("connection") != Some("close") {}
        }
    };
    let changes = async {
        for change in 0..=CHANGES {
            until("both have connected", async || told.load(SeqCst) == 2 * (change + 1)).await;
            match change {
                CHANGES => inbound.proxy.running.signal(Signal::TERM),
                0 => revoke(rig, &[&rig.first]),
                1 => rig.dir.set_ca(&(rig.ca.root_pem() + &OwnCa::new().root(-60))),
                _ => rig.dir.rotate(&rig.ca.issue(Leaf::server())),
            }
        }
    };
    tokio::join!(client(), client(), changes);
}

#[tokio::test]
async fn a_retired_connection_waits_for_a_head_that_has_begun_and_closes_when_idle() {
    let mut inbound = Inbound::start("https", &ANY).await;
    let (mut slow, mut idle) = (inbound.client().await, inbound.client().await);
    slow.send(get("/")).await;
    let mut backend = inbound.accept().await;
    backend.message().await;
    backend.send(OK).await;
    slow.message().await.is(200, "");
    slow.send("POST /slow HTTP/1.1\r\nHost: a\r\n").await;

    inbound.rotate().await;
    assert_eq!(idle.rest().await, "");
    slow.send("Content-Length: 0\r\n\r\n").await;
    assert_eq!(backend.message().await.first_line, "POST /slow HTTP/1.1");
    backend.send(OK).await;
    assert_eq!(slow.message().await.header("connection"), Some("close"));
}

#[tokio::test]
async fn a_tunnel_outlives_new_dates_on_its_root_and_ends_when_the_key_leaves() {
    let mut inbound = Inbound::start("tls", &ANY).await;
    let own = OwnCa::new();
    let trust = async |inbound: &mut Inbound, root: &str| {
        inbound.rig.dir.set_ca(&(inbound.rig.ca.root_pem() + root));
        inbound.proxy.running.logged_line("loaded a certificate").await;
    };
    trust(&mut inbound, &own.root(-3600)).await;
    let config = own.client(&inbound.rig);
    let mut tunnel = Wire::new(shake_hands(&inbound.proxy.address, config).await);
    let mut backend = inbound.accept().await;

    for begins_in in [1, 600] {
        trust(&mut inbound, &own.root(begins_in)).await;
        // Another change, by whose end the tunnel has been judged.
        inbound.rotate().await;
        backend.send("a").await;
        assert_eq!(tunnel.exactly(1).await, "a");
    }
    trust(&mut inbound, "").await;
    assert!(tunnel.breaks().await);
}

#[tokio::test]
async fn a_revoked_client_is_cut_off_while_its_root_is_not_yet_valid() {
    let mut inbound = Inbound::start("tls", &ANY).await;
    let own = OwnCa::new();
    inbound.rig.dir.set_ca(&(inbound.rig.ca.root_pem() + &own.root(-3600)));
    inbound.proxy.running.logged_line("loaded a certificate").await;
    let config = own.client(&inbound.rig);
    let mut tunnel = Wire::new(shake_hands(&inbound.proxy.address, config).await);
    let _backend = inbound.accept().await;
    inbound.rig.dir.set_ca(&(inbound.rig.ca.root_pem() + &own.root(600)));
    inbound.proxy.running.logged_line("loaded a certificate").await;
    CertDir::replace(inbound.rig.path("crl.pem"), own.crl(CLIENT_SERIAL..CLIENT_SERIAL + 1));
    assert!(tunnel.breaks().await);
}

#[tokio::test]
async fn a_client_that_is_revoked_during_its_handshake_is_cut_off_and_logged() {
    let mut inbound = Inbound::start("https", &ANY).await;
    let client = inbound.rig.ca.issue(Leaf::client());
    let config = client.client_config(&inbound.rig.ca.root_pem());
    let address = inbound.proxy.address.trim_start_matches("https://");
    let mut tcp = TcpStream::connect(address).await.unwrap();
    // Only the hello passes, so the client's certificate stays in this pipe.
    let (near, mut far) = tokio::io::duplex(1 << 16);
    let relay = async {
        let mut hello = Vec::with_capacity(1 << 16);
        far.read_buf(&mut hello).await?;
        tcp.write_all(&hello).await?;
        tokio::io::copy(&mut tcp, &mut far).await
    };
    let handshake =
        TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), near);
    let mut wire = tokio::select! {
        tls = soon(handshake) => Wire::new(tls.unwrap()),
        ended = relay => panic!("the proxy has closed the connection: {ended:?}"),
    };
    wire.send(get("/")).await;
    revoke(&inbound.rig, &[&client]);
    inbound.proxy.running.logged_line("generation=2").await;

    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut far, &mut tcp).await });
    assert_eq!(wire.rest().await, "");
    let line = inbound.proxy.running.logged_line("cutting off").await;
    assert!(line.contains(client.serial()), "{line}");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn long_tunnels_of_either_direction_do_not_each_keep_a_revocation_list() {
    let (rig, own) = (Rig::new(), OwnCa::new());
    let server = rig.server(Speaks::Http1).await;
    let list = rig.path("crl.pem");
    CertDir::replace(&list, own.crl(0..1));
    let to = format!("tls://{}", server.address());
    // Or else what is free counts too: glibc keeps a heap for each thread that has parsed a list.
    let one_heap = "export MALLOC_ARENA_MAX=1 MALLOC_MMAP_THRESHOLD_=65536";
    let command = rig.command(TCP, &to, &["--crl", &list]);
    let mut outbound = Proxy::start(&mut after(one_heap, &command)).await;
    let mut inbound = Inbound::start_after(one_heap, "tls", &ANY).await;
    let (mut tunnels, mut sizes) = (Vec::new(), Vec::new());
    for round in 0..14 {
        let changed = own.crl(round..round + ENTRIES);
        CertDir::replace(&list, &changed);
        CertDir::replace(inbound.rig.path("crl.pem"), &changed);
        outbound.running.logged_line("loaded a certificate").await;
        inbound.proxy.running.logged_line("loaded a certificate").await;
        let mut out = outbound.connect().await;
        out.get("/").await.is(200, "");
        tunnels.extend([out, inbound.client().await, inbound.accept().await]);
        sizes.push([outbound.memory("RssAnon:"), inbound.proxy.memory("RssAnon:")]);
    }
    for side in 0..2 {
        let bytes_per_entry = sizes[13][side].saturating_sub(sizes[5][side]) * 1024 / 8 / ENTRIES;
        // An entry has 22 bytes in the file, and about 200 in each verifier.
        assert!(bytes_per_entry < 100, "{bytes_per_entry} bytes on side {side}: {sizes:?}");
    }
}

/// A CA whose root can be issued again, and whose lists can be long.
struct OwnCa(Issuer<'static, KeyPair>);

impl OwnCa {
    fn new() -> Self {
        Self(Issuer::new(Self::params(0), KeyPair::generate().unwrap()))
    }

    fn params(begins_in: i64) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "own root");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_before = time::OffsetDateTime::now_utc() + time::Duration::seconds(begins_in);
        params
    }

    fn root(&self, begins_in: i64) -> String {
        Self::params(begins_in).self_signed(self.0.key()).unwrap().pem()
    }

    fn client(&self, rig: &Rig) -> ClientConfig {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new(["client.test".into()]).unwrap();
        params.serial_number = Some(CLIENT_SERIAL.into());
        let leaf = params.signed_by(&key, &self.0).unwrap();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(rig.ca.root_pem().as_bytes()).unwrap()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider);
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let chain = vec![leaf.der().clone()];
        builder.with_root_certificates(roots).with_client_auth_cert(chain, key).unwrap()
    }

    fn crl(&self, serials: std::ops::Range<u64>) -> String {
        let now = SystemTime::now();
        let entry = |serial: u64| rcgen::RevokedCertParams {
            serial_number: serial.into(),
            revocation_time: now.into(),
            reason_code: None,
            invalidity_date: None,
        };
        let params = rcgen::CertificateRevocationListParams {
            this_update: now.into(),
            next_update: (now + Duration::from_secs(3600)).into(),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: serials.map(entry).collect(),
            key_identifier_method: rcgen::KeyIdMethod::Sha256,
        };
        params.signed_by(&self.0).unwrap().pem().unwrap()
    }
}

const CHANGES: usize = 6;
const CLIENT_SERIAL: u64 = 1 << 40;
const ENTRIES: u64 = 10_000;

//! An identity that the program pushes, and clients that need none.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use freshtls::testing::{Authority, Issued, Leaf};
use freshtls::{
    Consul, Credentials, CredentialsSender, ErrorKind, Fault, Keyloader, Nomad, Options, Reload,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{Signer, SigningKey};
use rustls::{SignatureAlgorithm, SignatureScheme};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::ends::from_now;
use crate::server::Wire;
use crate::support::*;

on_every_wire!(
    a_push_reaches_the_server_and_a_bad_one_does_not,
    a_key_that_stays_outside_signs_the_handshake
);

fn own(issued: &Issued) -> Credentials {
    Credentials::new().certificate(issued.chain_pem(), issued.key_pem())
}

async fn start(world: &World, own: Credentials) -> (Keyloader, CredentialsSender, Caller) {
    let (keys, sender) = Keyloader::pushed("default", own.ca(world.ca.root_pem())).await.unwrap();
    let caller = Caller::new(world.wire, &keys, &[world.server.address], Options::new());
    (keys, sender, caller)
}

async fn a_push_reaches_the_server_and_a_bad_one_does_not(wire: Wire) {
    let world = World::new(wire).await;
    let (first, next) = (world.issue(), world.issue());
    let (keys, sender, caller) = start(&world, own(&first)).await;
    assert_eq!(caller.write().await.unwrap(), first.serial());
    assert_eq!(sender.set(own(&next)).await.unwrap(), Reload::Changed);
    assert_eq!(sender.set(own(&next)).await.unwrap(), Reload::Unchanged);
    assert_eq!(keys.reload().await.unwrap(), Reload::Unchanged);

    let other = world.issue();
    let pem = |chain: &str, key: &str| Credentials::new().certificate(chain, key);
    for (bad, fault) in [
        (Credentials::new(), Fault::Empty),
        (own(&other).crl("garbage"), Fault::Malformed),
        (pem(&other.chain_pem(), first.key_pem()), Fault::KeyMismatch),
        (pem(other.key_pem(), &other.chain_pem()), Fault::WrongContent),
        (pem(other.leaf_pem(), other.key_pem()), Fault::MissingIntermediate),
        (pem(&" ".repeat(5 << 20), other.key_pem()), Fault::Unreadable),
        (own(&world.issue_valid(-7200, -3600)), Fault::Expired),
        (own(&other).ca("garbage"), Fault::Malformed),
    ] {
        assert!(!format!("{bad:?}").contains("BEGIN"));
        assert_eq!(sender.set(bad).await.unwrap_err().fault(), fault);
        assert_eq!(metric(&keys, "last_reload_successful", ""), 0);
        assert_eq!(caller.write().await.unwrap(), next.serial());
    }
    assert_eq!((keys.status().health().failures(), world.server.accepted()), (8, 2));
}

#[tokio::test]
async fn der_is_taken_and_either_half_can_be_replaced_alone() {
    let world = World::new(Wire::Http2).await;
    let issued = world.issue();
    let chain = issued.chain_pem();
    let chain =
        CertificateDer::pem_slice_iter(chain.as_bytes()).flat_map(|der| der.unwrap().to_vec());
    let key = PrivateKeyDer::from_pem_slice(issued.key_pem().as_bytes()).unwrap();
    let der = Credentials::new().certificate(chain.collect::<Vec<_>>(), key.secret_der());
    let (_keys, sender, caller) = start(&world, der).await;
    assert_eq!(caller.read().await.unwrap(), issued.serial());

    sender.set(Credentials::new().ca(Authority::new("other").root_pem())).await.unwrap();
    assert_eq!(caller.read().await.unwrap_err().kind(), ErrorKind::ServerUntrusted);
    sender.set(Credentials::new().ca(world.ca.root_pem())).await.unwrap();
    assert_eq!(caller.read().await.unwrap(), issued.serial());
}

#[tokio::test]
async fn a_failure_that_the_program_reports_shows_until_its_next_push() {
    let (logs, world) = (Logs::capture(), World::new(Wire::Http2).await);
    let issued = world.issue();
    let (keys, sender, _) = start(&world, own(&issued)).await;
    sender
        .report_failure_of(freshtls::Part::Certificate, "the secret manager is down\nERROR forged");
    assert!(keys.status().health().last_error().unwrap().contains("secret manager is down"));
    assert_eq!((metric(&keys, "last_reload_successful", ""), logs.count("ERROR")), (0, 1));
    sender.set(own(&issued)).await.unwrap();
    assert_eq!(metric(&keys, "last_reload_successful", ""), 1);
}

#[tokio::test]
async fn a_certificate_that_is_not_valid_yet_is_held_until_it_is() {
    let world = World::new(Wire::Http2).await;
    let (keys, sender, caller) = start(&world, own(&world.issue())).await;
    let early = world.issue_valid(4, 3600);
    assert_eq!(sender.set(own(&early)).await.unwrap_err().fault(), Fault::NotYetValid);
    sender.set(Credentials::new().ca(world.ca.root_pem())).await.unwrap();
    caller.until_served(early.serial()).await;
    assert_eq!(keys.status().health().last_error(), None);
}

/// As a hardware module that cannot tell its public key.
#[derive(Debug)]
struct Opaque {
    key: Arc<dyn SigningKey>,
    uses: AtomicUsize,
    /// It hangs while somebody else holds this.
    device: Mutex<()>,
}

impl Opaque {
    fn holding(issued: &Issued) -> Arc<Self> {
        let der = PrivateKeyDer::from_pem_slice(issued.key_pem().as_bytes()).unwrap();
        let key = backend::sign::any_supported_type(&der).unwrap();
        Arc::new(Self { key, uses: AtomicUsize::new(0), device: Mutex::new(()) })
    }
}

impl SigningKey for Opaque {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        self.uses.fetch_add(1, SeqCst);
        drop(self.device.lock());
        self.key.choose_scheme(offered)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.key.algorithm()
    }
}

async fn a_key_that_stays_outside_signs_the_handshake(wire: Wire) {
    let world = World::new(wire).await;
    // The intermediate and a stranger's leaf both outlast ours, and come before it.
    let (ours, stranger) = (world.issue_valid(-60, 600), world.issue_valid(-60, 7200));
    let chain = format!("{}{}", stranger.chain_pem(), ours.leaf_pem());
    let key = Opaque::holding(&ours);
    let signed_by = |key| Credentials::new().certificate_with_signer(chain.as_str(), key);
    let (_keys, sender, caller) = start(&world, signed_by(key.clone())).await;
    assert_eq!(caller.write().await.unwrap(), ours.serial());
    assert_eq!((key.uses.load(SeqCst), world.server.last().chain_length), (2, 2));

    assert_eq!(sender.set(signed_by(key)).await.unwrap(), Reload::Unchanged);
    assert_eq!(sender.set(signed_by(Opaque::holding(&ours))).await.unwrap(), Reload::Changed);
    let unrelated = Opaque::holding(&world.ca.issue(Leaf::client()));
    assert_eq!(sender.set(signed_by(unrelated)).await.unwrap_err().fault(), Fault::KeyMismatch);
}

#[tokio::test]
#[expect(clippy::await_holding_lock, reason = "that is the hang")]
async fn a_key_that_hangs_holds_up_no_later_push_and_does_not_undo_it() {
    let world = World::new(Wire::Http2).await;
    let (_keys, sender, caller) = start(&world, own(&world.issue())).await;
    let (slow, later) = (world.issue(), world.issue());
    let key = Opaque::holding(&slow);
    let device = key.device.lock().unwrap();
    let (second, signed) =
        (sender.clone(), Credentials::new().certificate_with_signer(slow.chain_pem(), key.clone()));
    let hanging = tokio::spawn(async move { second.set(signed).await });
    until("it hangs", || key.uses.load(SeqCst) == 1).await;
    soon(sender.set(own(&later))).await.unwrap();
    drop(device);
    assert_eq!(soon(hanging).await.unwrap().unwrap(), Reload::Unchanged);
    assert_eq!(caller.read().await.unwrap(), later.serial());
}

#[tokio::test]
async fn revocation_lists_stay_until_they_are_replaced_or_ended() {
    let world = World::new(Wire::Http2).await;
    let first = own(&world.issue()).crl(world.ca.crl(&[], from_now(60)));
    let (keys, sender, _) = start(&world, first).await;
    let renewal = || own(&world.issue()).ca(world.ca.root_pem());
    sender.set(renewal()).await.unwrap();
    assert!(keys.current().crl_next_update().is_some());
    sender.set(renewal().without_crls()).await.unwrap();
    sender.set(renewal()).await.unwrap();
    assert_eq!(keys.current().crl_next_update(), None);
}

#[tokio::test]
async fn a_plain_address_needs_no_ca_and_a_tls_address_says_that_it_does() {
    let keys = Keyloader::without_tls();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let consul = Consul::builder(&keys, format!("http://{address}")).build().unwrap();
    let serve = async {
        let (mut tcp, _) = listener.accept().await.unwrap();
        assert!(tcp.read(&mut [0; 1024]).await.unwrap() > 0);
        tcp.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n\"me\"").await.unwrap();
    };
    assert_eq!(soon(async { tokio::join!(consul.leader(), serve) }).await.0.unwrap(), "me");
    let error = Consul::builder(&keys, format!("https://{address}")).build().unwrap_err();
    assert!(error.to_string().contains("needs a CA"), "{error}");
}

#[tokio::test]
async fn a_function_of_the_users_finds_nomads_servers() {
    let (world, dead) = (World::new(Wire::Rpc).await, closed_port());
    let lists = [dead.local_addr().unwrap(), world.server.address]
        .map(|it| ["no such host".into(), it.to_string()]);
    let runs = AtomicUsize::new(0);
    let find = move || {
        std::future::ready(Ok::<_, String>(lists[runs.fetch_add(1, SeqCst).min(1)].clone()))
    };
    let nomad = Nomad::builder(&world.keys).discover_with(find).build().unwrap();
    assert_eq!(soon(nomad.call::<String>("Job.GetJob", &())).await.unwrap(), world.first);

    let failing = Nomad::builder(&world.keys).options(Options::new().retry_window(secs(0)));
    let failing = failing.discover_with(|| async { Err::<[&str; 0], _>("the registry is down") });
    let error = soon(failing.build().unwrap().leader()).await.unwrap_err();
    assert!(error.kind() == ErrorKind::NoServers && error.to_string().contains("registry is down"));
    assert!(error.is_transient());
}

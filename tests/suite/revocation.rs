//! Revocation lists, at both ends.

use freshtls::testing::{Authority, CertDir, Leaf};
use rustls::pki_types::CertificateRevocationListDer;
use rustls::pki_types::pem::PemObject;

use crate::ends::{End, Handshake, from_now};
use crate::support::*;

const LISTED: &str = "is on a revocation list";

async fn ends() -> (Authority, End, End) {
    let ca = Authority::new("root").intermediate("issuer");
    let server = End::with_crl(&ca, Leaf::server()).await;
    let client = End::with_crl(&ca, Leaf::client()).await;
    (ca, server, client)
}

#[tokio::test]
async fn a_new_list_is_noticed_and_refuses_a_client_until_it_rotates() {
    let (ca, server, client) = ends().await;
    let (open, _theirs) = Handshake::between(&server, &client).await.works();
    CertDir::replace(server.crl(), ca.crl(&[&client.first], from_now(3600)));
    soon(open.retired()).await;
    Handshake::between(&server, &client).await.server_refuses(LISTED);
    client.rotate().await;
    Handshake::between(&server, &client).await.works();
}

#[tokio::test]
async fn a_revoked_server_is_refused_until_it_rotates() {
    let (ca, server, client) = ends().await;
    client.set_crl(&ca.crl(&[&server.first], from_now(3600))).await;
    Handshake::between(&server, &client).await.client_refuses(LISTED);
    server.rotate().await;
    Handshake::between(&server, &client).await.works();
}

#[tokio::test]
async fn a_bad_list_keeps_the_last_good_one() {
    let (ca, server, client) = ends().await;
    let good = ca.crl(&[&client.first], from_now(3600));
    server.set_crl(&good).await;
    // The entry's date follows its serial, and becomes 31 February.
    let mut bad_entry =
        CertificateRevocationListDer::from_pem_slice(good.as_bytes()).unwrap().to_vec();
    let serial = client.first.serial().split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap());
    let serial: Vec<_> = serial.collect();
    let date =
        bad_entry.windows(serial.len()).position(|at| at == serial).unwrap() + serial.len() + 2;
    bad_entry[date + 2..date + 6].copy_from_slice(b"0231");
    for bad in
        [&b""[..], b"garbage", &good.as_bytes()[..good.len() / 2], ca.pem().as_bytes(), &bad_entry]
    {
        CertDir::replace(server.crl(), bad);
        let error = soon(server.keys.reload()).await.unwrap_err();
        assert!(error.to_string().contains("crl.pem"), "{error}");
        Handshake::between(&server, &client).await.server_refuses(LISTED);
    }
}

#[tokio::test]
async fn an_overdue_list_is_still_enforced_and_shows_in_the_metric() {
    let (ca, server, client) = ends().await;
    let due = from_now(-60);
    server.set_crl(&ca.crl(&[&client.first], due)).await;
    assert_eq!(metric(&server.keys, "crl_next_update_timestamp_seconds", ""), due.unix());
    Handshake::between(&server, &client).await.server_refuses(LISTED);
    client.rotate().await;
    Handshake::between(&server, &client).await.works();
}

#[tokio::test]
async fn the_newest_list_of_an_issuer_counts_in_either_order() {
    let (ca, server, client) = ends().await;
    let due = from_now(-60);
    let (old, new) = (ca.crl(&[], due), ca.crl(&[&client.first], due));
    for both in [format!("{old}{new}"), format!("{new}{old}")] {
        server.set_crl(&both).await;
        Handshake::between(&server, &client).await.server_refuses(LISTED);
    }
}

#[tokio::test]
async fn neither_an_older_list_nor_another_issuers_lets_a_revoked_client_back_in() {
    let root = Authority::new("root");
    let old = root.intermediate("issuer");
    let server = End::with_crl(&old, Leaf::server()).await;
    let client = End::new(&old, Leaf::client()).await;
    let older = old.crl(&[], from_now(3600));
    server.set_crl(&old.crl(&[&client.first], from_now(3600))).await;
    let [renamed, namesake] = ["next", "issuer"].map(|name| root.intermediate(name));
    for list in [older, renamed.crl(&[], from_now(3600)), namesake.crl(&[], from_now(3600))] {
        server.set_crl(&list).await;
        Handshake::between(&server, &client).await.server_refuses(LISTED);
        let notes = server.keys.current().notes().to_vec();
        assert!(notes.iter().any(|it| it.cause().contains("stays in force")), "{notes:?}");
    }
    // As when a hold is lifted.
    server.set_crl(&old.crl(&[], from_now(3600))).await;
    Handshake::between(&server, &client).await.works();
}

#[tokio::test]
async fn a_list_says_nothing_of_another_ca_of_the_same_name() {
    let root = Authority::new("root");
    let roots = [Authority::new("twin"), Authority::new("twin")];
    for [listed, twin] in [[root.intermediate("twin"), root.intermediate("twin")], roots] {
        let server = End::with_crl(&listed, Leaf::server()).await;
        let (sound, revoked) =
            (End::new(&twin, Leaf::client()).await, End::new(&listed, Leaf::client()).await);
        for end in [&server, &sound, &revoked] {
            end.trust(&[&listed, &twin]).await;
        }
        // The same serial from another key is another certificate.
        server.set_crl(&listed.crl(&[&revoked.first, &sound.first], from_now(3600))).await;
        Handshake::between(&server, &sound).await.works();
        Handshake::between(&server, &revoked).await.server_refuses(LISTED);
    }
}

#[tokio::test]
async fn a_list_with_a_bad_signature_lets_nobody_in_until_a_good_one_comes() {
    let (ca, server, client) = ends().await;
    let good = ca.crl(&[], from_now(3600));
    let newer = ca.crl(&[], from_now(3600));
    let mut forged =
        CertificateRevocationListDer::from_pem_slice(newer.as_bytes()).unwrap().to_vec();
    *forged.last_mut().unwrap() ^= 1;
    CertDir::replace(server.crl(), forged);
    soon(server.keys.reload()).await.unwrap();
    Handshake::between(&server, &client).await.server_refuses("did not sign it");
    server.set_crl(&good).await;
    Handshake::between(&server, &client).await.works();
}

#[cfg(feature = "commands")]
#[tokio::test]
async fn the_crl_flag_refuses_a_revoked_server() {
    let (ca, server, client) = ends().await;
    use freshtls::testing::{Speaks, StandIn};
    let stand_in = StandIn::builder(Speaks::Http1, &ca).start().await;
    stand_in.reconfigure(&server.first, &ca.root_pem());
    let call = async || {
        let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_freshtls"));
        command.args(["call", "consul", "/v1/x", "--address", &stand_in.url()]);
        command.arg("--cert").arg(client.dir.cert()).arg("--key").arg(client.dir.key());
        command.arg("--ca").arg(client.dir.ca()).arg("--crl").arg(client.crl());
        soon(command.env_clear().kill_on_drop(true).output()).await.unwrap()
    };
    assert!(call().await.status.success());
    CertDir::replace(client.crl(), ca.crl(&[&server.first], from_now(3600)));
    let output = call().await;
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains(LISTED), "{said}");
    assert_eq!(stand_in.seen().len(), 1);
}

#[tokio::test]
async fn a_list_that_is_larger_than_other_files_may_be_is_enforced() {
    let (ca, server, client) = ends().await;
    let other = ca.issue(Leaf::client());
    let mut listed = vec![&other; 120_000];
    listed.push(&client.first);
    let list = ca.crl(&listed, from_now(3600));
    assert!(list.len() > 4 << 20, "{}", list.len());
    server.set_crl(&list).await;
    Handshake::between(&server, &client).await.server_refuses(LISTED);
}

#[tokio::test]
async fn a_renewal_passes_beside_a_bad_list_and_the_fault_shows() {
    for too_large in [false, true] {
        let (ca, server, client) = ends().await;
        server.set_crl(&ca.crl(&[&client.first], from_now(3600))).await;
        CertDir::replace(server.crl(), "garbage");
        if too_large {
            let file = std::fs::File::options().write(true).open(server.crl()).unwrap();
            file.set_len((64 << 20) + 1).unwrap();
        }
        let renewed = ca.issue(Leaf::server());
        server.dir.rotate(&renewed);
        let error = soon(server.keys.reload()).await.unwrap_err().to_string();
        assert!(error.contains("crl.pem") && error.contains("64 MiB") == too_large, "{error}");
        assert_eq!(metric(&server.keys, "last_reload_successful", ""), 0);

        Handshake::between(&server, &client).await.server_refuses(LISTED);
        client.rotate().await;
        let (_, stream) = Handshake::between(&server, &client).await.works();
        assert_eq!(stream.peer().unwrap().serial(), renewed.serial());

        server.set_crl(&ca.crl(&[], from_now(3600))).await;
        assert_eq!(metric(&server.keys, "last_reload_successful", ""), 1);
    }
}

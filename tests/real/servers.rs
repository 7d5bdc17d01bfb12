//! Our acceptor under curl and OpenSSL, and revocation lists from Vault.

use std::net::SocketAddr;
use std::process::Stdio;

use freshtls::http::Method;
use freshtls::testing::{Authority, CertDir, Leaf, Writer};
use freshtls::tls::{Acceptor, Connector, Listener, Peers};
use freshtls::{ErrorKind, Files, HandshakeResult, Keyloader, Timestamp};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::Command;

use crate::support::*;

const WELCOME: &str = "you are in";

async fn listen(keys: &Keyloader) -> SocketAddr {
    let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut listener = Listener::new(tcp, Acceptor::new(keys, Peers::any()));
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let mut stream = BufReader::new(listener.accept().await.0);
            let mut line = String::new();
            while stream.read_line(&mut line).await.is_ok_and(|length| length > 2) {}
            let reply = format!("HTTP/1.0 200 OK\r\n\r\n{WELCOME}\n");
            let _ = (stream.write_all(reply.as_bytes()).await, stream.shutdown().await);
        }
    });
    address
}

/// All that the program prints.
async fn run(command: &mut Command, input: &str) -> String {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().expect("curl and openssl are installed");
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes()).await;
    let output = soon("the client", child.wait_with_output()).await.unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()
}

async fn curl(address: SocketAddr, dir: &CertDir, version: &str) -> String {
    let mut command = Command::new("curl");
    command.args(["-q", "-sS", "--noproxy", "*", "-w", "%{certs}", &format!("--tlsv{version}")]);
    command.args(["--tls-max", version, &format!("https://{address}/")]);
    command.arg("--cert").arg(dir.cert()).arg("--key").arg(dir.key()).arg("--cacert").arg(dir.ca());
    run(&mut command, "").await
}

/// Offers the last session if OpenSSL could save one, and saves the next.
async fn s_client(address: SocketAddr, dir: &CertDir, version: &str) -> String {
    let (mut command, session) = (Command::new("openssl"), dir.path().join("session"));
    command.args([
        "s_client",
        "-ign_eof",
        "-verify_return_error",
        "-connect",
        &address.to_string(),
    ]);
    command.arg(format!("-tls{}", version.replace('.', "_"))).arg("-sess_out").arg(&session);
    command.arg("-cert").arg(dir.cert()).arg("-key").arg(dir.key()).arg("-CAfile").arg(dir.ca());
    if session.exists() {
        command.arg("-sess_in").arg(&session);
    }
    let said = run(&mut command, "GET / HTTP/1.0\r\n\r\n").await;
    assert!(!said.contains("Reused,") && !session.exists(), "a session was handed out: {said}");
    said
}

#[tokio::test]
#[ignore = "needs curl and openssl"]
async fn curl_and_openssl_see_a_rotation_and_keep_no_ticket_to_get_back_in_with() {
    for version in ["1.2", "1.3"] {
        let (ca, other) = (Authority::new("ours"), Authority::new("other"));
        let (both, due) = (
            ca.root_pem() + &other.root_pem(),
            Timestamp::from_unix(Timestamp::now().unix() + 3600),
        );
        let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::server()), &both);
        let crl = dir.path().join("crl.pem");
        CertDir::replace(&crl, ca.crl(&[], due));
        let keys = Keyloader::builder(dir.files().crl(&crl)).start().await.unwrap();
        let address = listen(&keys).await;
        let issued = [ca.issue(Leaf::client()), other.issue(Leaf::client())];
        let clients = issued.each_ref().map(|issued| CertDir::new(Writer::Rename, issued, &both));
        let visit = async |client| {
            [curl(address, client, version).await, s_client(address, client, version).await]
        };

        for client in &clients {
            let next = ca.issue(Leaf::server());
            dir.rotate(&next);
            keys.reload().await.unwrap();
            for said in visit(client).await {
                assert!(said.contains(WELCOME) && said.contains(next.leaf_pem().trim()), "{said}");
            }
        }
        CertDir::replace(&crl, ca.crl(&[&issued[0]], due));
        dir.set_ca(&ca.root_pem());
        keys.reload().await.unwrap();
        for client in &clients {
            for said in visit(client).await {
                assert!(!said.contains(WELCOME), "{said}");
            }
        }
        let refusals = async || keys.status().handshakes(HandshakeResult::Untrusted) == 4;
        until("all four were refused for their certificates", refusals).await;
    }
}

#[tokio::test]
#[ignore = "needs real servers"]
async fn a_list_from_vault_is_enforced_at_both_ends() {
    let pki = Pki::new();
    let vault = VaultServer::start(&pki).await;
    vault.post("sys/mounts/pki", json!({"type": "pki"})).await;
    let root = json!({"common_name": "root", "key_type": "ec", "ttl": "24h"});
    vault.post("pki/root/generate/internal", root).await;
    vault
        .post("pki/roles/any", json!({"allow_any_name": true, "key_type": "ec", "ttl": "1h"}))
        .await;
    let dir = tempfile::tempdir().unwrap();
    // One end reads PEM, and the other DER.
    let fetch = async |name: &str| {
        let path = if name == "server" { "pki/crl/pem" } else { "pki/crl" };
        let reply = vault.admin.request(Method::GET, path).send().await.unwrap();
        let file = dir.path().join(format!("{name}.crl"));
        CertDir::replace(&file, reply.bytes());
        file
    };
    let identity = async |name: &str| {
        let issued = vault.post("pki/issue/any", json!({"common_name": name})).await["data"].take();
        let [cert, key, ca] = ["certificate", "private_key", "issuing_ca"].map(|part| {
            let path = dir.path().join(format!("{name}.{part}"));
            CertDir::replace(&path, issued[part].as_str().unwrap());
            path
        });
        let files = Files::new(cert, key, ca).crl(fetch(name).await);
        (Keyloader::builder(files).start().await.unwrap(), issued["serial_number"].clone())
    };
    let ((server, server_serial), (client, client_serial)) =
        (identity("server").await, identity("client").await);
    let (acceptor, connector) =
        (Acceptor::new(&server, Peers::named(["client"])), Connector::new(&client));
    let handshake = async || {
        let (near, far) = tokio::io::duplex(1 << 16);
        tokio::join!(acceptor.accept(far), connector.connect("server", near))
    };
    let (accepted, connected) = handshake().await;
    let _open = (accepted.unwrap(), connected.unwrap());

    vault.post("pki/revoke", json!({"serial_number": client_serial})).await;
    fetch("server").await;
    server.reload().await.unwrap();
    assert_says(
        &fails_with(ErrorKind::ClientUntrusted, handshake().await.0),
        &["is on a revocation list"],
    );

    vault.post("pki/revoke", json!({"serial_number": server_serial})).await;
    fetch("client").await;
    client.reload().await.unwrap();
    assert_says(
        &fails_with(ErrorKind::ServerUntrusted, handshake().await.1),
        &["is on a revocation list"],
    );
}

//! Another local user at a route on loopback, in front of a real Vault.

use serde_json::json;
use tokio::process::Command;

use crate::support::*;

const NOBODY: u32 = 65534;

async fn route(pki: &Pki, to: &str, flags: &[&str]) -> (Running, Identity, u16) {
    let (files, port) = (pki.identity("host"), free_port());
    let listen = format!("127.0.0.1:{port}");
    let arguments = [&["proxy", "--listen", &listen, "--to", to], flags].concat();
    let proxy = Running::start(&mut with_files(&arguments, &files));
    proxy.logged("listens", 1).await;
    (proxy, files, port)
}

async fn log_in_as(user: u32, port: u16) -> String {
    let mut curl = Command::new("curl");
    curl.args(["-s", "-w", "%{http_code}", "--noproxy", "*", "-X", "POST"]).uid(user);
    let output = curl.arg(format!("http://127.0.0.1:{port}/v1/auth/cert/login")).output().await;
    String::from_utf8(output.unwrap().stdout).unwrap()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn as_root_another_user_gets_the_hosts_token_only_if_the_route_says_so() {
    let pki = Pki::new();
    let vault = VaultServer::start(&pki).await;
    vault.post("sys/auth/cert", json!({"type": "cert"})).await;
    vault.post("auth/cert/certs/host", json!({"certificate": pki.roots()})).await;
    let (requests, tunnel) = (vault.url(), vault.url().replace("https", "tls"));
    let rule = "POST /v1/auth/cert/login";
    for (to, flags, is_open) in [
        (&requests, &[][..], false),
        (&tunnel, &[], false),
        (&requests, &["--allow-user", "1"], false),
        (&requests, &["--allow-user", "1", "--allow-request", rule], false),
        (&requests, &["--allow-user", "nobody"], true),
        (&tunnel, &["--allow-user", "65534"], true),
        (&requests, &["--allow-user", "any"], true),
        (&requests, &["--allow-request", rule], true),
        (&requests, &["--allow-remote"], true),
    ] {
        let (proxy, _files, port) = route(&pki, to, flags).await;
        assert!(log_in_as(0, port).await.contains("client_token"), "{flags:?}");
        let said = log_in_as(NOBODY, port).await;
        assert_eq!(said.contains("client_token"), is_open, "{to} {flags:?}: {said}");
        if !is_open {
            assert!(
                to == &tunnel || said.ends_with("403") && said.contains("`allow_user`"),
                "{said}"
            );
            proxy.logged("user 65534", 1).await;
        }
    }
}

/// The kernel gives a socket that its owner has closed the user 0.
#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn as_root_a_user_who_has_hung_up_is_not_taken_for_root() {
    let pki = Pki::new();
    let vault = VaultServer::start(&pki).await;
    vault.mount_kv("secret").await;
    let (proxy, _files, port) = route(&pki, &vault.url(), &[]).await;
    let request = format!(
        "POST /v1/secret/data/a HTTP/1.1\r\nHost: localhost\r\nX-Vault-Token: {}\r\n\
         Content-Length: 16\r\n\r\n{{\"data\":{{\"a\":1}}}}",
        vault.root_token
    );
    proxy.signal(rustix::process::Signal::STOP);
    let mut client = Command::new("bash");
    client.args(["-c", &format!("printf %s \"$0\" > /dev/tcp/127.0.0.1/{port}"), &request]);
    assert!(client.uid(NOBODY).status().await.unwrap().success());
    proxy.signal(rustix::process::Signal::CONT);
    proxy.logged("whose user is unknown", 1).await;
    assert!(vault.admin.read::<serde_json::Value>("secret/data/a").await.unwrap().is_none());
}

//! Tokens that change, as each of the three servers sees them.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use freshtls::http::Method;
use freshtls::metrics::Collector;
use freshtls::testing::{Answer, Authority, CertDir, Leaf, Seen, Speaks, StandIn, Writer};
use freshtls::{Consul, Error, ErrorKind, Keyloader, Nomad, Timestamp, Token, Vault};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{soon, until};

const FIRST: &str = "11111111-1111-4111-8111-111111111111";
const SECOND: &str = "22222222-2222-4222-8222-222222222222";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Product {
    Consul,
    Vault,
    Nomad,
}

impl Product {
    /// Nomad's client repeats a first denial, as a server that has just started denies everyone.
    fn first_tries(self) -> usize {
        if self == Self::Nomad { 2 } else { 1 }
    }
}

const PRODUCTS: [Product; 3] = [Product::Consul, Product::Vault, Product::Nomad];

enum Client {
    Consul(Consul),
    Vault(Vault),
    Nomad(Nomad),
}

struct Scene {
    client: Client,
    server: StandIn,
    _dir: CertDir,
}

impl Scene {
    /// The server calls a token dead when `is_dead` says so.
    async fn new(
        product: Product,
        token: &Token,
        is_dead: impl Fn(&str) -> bool + Send + Sync + 'static,
    ) -> Self {
        let ca = Authority::new("root");
        let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
        let keys = Keyloader::builder(dir.files()).start().await.unwrap();
        let (speaks, refusal) = match product {
            Product::Consul => (Speaks::Http1, "ACL not found"),
            Product::Vault => {
                (Speaks::Http2, r#"{"errors":["permission denied","invalid token"]}"#)
            }
            Product::Nomad => (Speaks::NomadRpc, "ACL token not found"),
        };
        let server = StandIn::builder(speaks, &ca).handler(move |seen| {
            // The client asks this only about a token that was called dead.
            let dead = seen.target.ends_with("/token/self")
                || token_in(&seen).is_some_and(|token| is_dead(&token));
            std::future::ready(if dead { Answer::error(403, refusal) } else { Answer::json("") })
        });
        let (server, token) = (server.start().await, token.clone());
        let client = match product {
            Product::Consul => {
                Client::Consul(Consul::builder(&keys, server.url()).token(token).build().unwrap())
            }
            Product::Vault => {
                Client::Vault(Vault::builder(&keys, server.url()).token(token).build().unwrap())
            }
            Product::Nomad => {
                let builder = Nomad::builder(&keys).address(server.address().to_string());
                Client::Nomad(builder.token(token).build().unwrap())
            }
        };
        Self { client, server, _dir: dir }
    }

    /// Makes a write, which nothing but a new token may repeat. Returns the tokens that it sent.
    async fn write(&self) -> (Result<(), Error>, Vec<String>) {
        let outcome = match &self.client {
            Client::Consul(consul) => soon(consul.request(Method::PUT, "a").send()).await.map(drop),
            Client::Vault(vault) => soon(vault.request(Method::PUT, "a").send()).await.map(drop),
            Client::Nomad(nomad) => {
                soon(nomad.call_json("Job.Register", &serde_json::json!({}))).await.map(drop)
            }
        };
        (outcome, self.server.take_seen().iter().filter_map(token_in).collect())
    }

    async fn assert_sends(&self, expected: &[&str]) {
        let (outcome, sent) = self.write().await;
        outcome.unwrap();
        assert_eq!(sent, expected);
    }

    async fn sent_in_vain(&self) -> Vec<String> {
        let (outcome, sent) = self.write().await;
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TokenDead);
        sent
    }
}

fn token_in(seen: &Seen) -> Option<String> {
    if seen.target == "Job.Register" {
        let body: Value = serde_json::from_slice(&seen.body).unwrap();
        return body["AuthToken"].as_str().map(Into::into);
    }
    if seen.target.ends_with("/token/self") {
        return None;
    }
    let header = seen.headers.get("x-consul-token").or(seen.headers.get("x-vault-token"))?;
    Some(header.to_str().unwrap().into())
}

async fn token_file() -> (Token, std::path::PathBuf, TempDir) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("token");
    fs::write(&path, format!(" {FIRST}\n")).unwrap();
    (Token::from_file(&path).await.unwrap(), path, dir)
}

#[tokio::test]
async fn a_changed_file_is_sent_on_the_same_connection() {
    for product in PRODUCTS {
        let (token, path, _dir) = token_file().await;
        let scene = Scene::new(product, &token, |_| false).await;
        scene.assert_sends(&[FIRST]).await;
        CertDir::replace(&path, SECOND);
        until("the file is read", || token.health().changes() == 1).await;
        scene.assert_sends(&[SECOND]).await;
        assert_eq!(scene.server.accepted_connections(), 1, "{product:?}");
    }
}

#[tokio::test]
async fn a_pushed_token_is_sent_at_once_on_the_same_connection() {
    for product in PRODUCTS {
        let (token, sender) = Token::pushed("app", FIRST).unwrap();
        let scene = Scene::new(product, &token, |_| false).await;
        scene.assert_sends(&[FIRST]).await;
        sender.set(SECOND, None).unwrap();
        sender.set("two words", None).unwrap_err();
        scene.assert_sends(&[SECOND]).await;
        assert_eq!(scene.server.accepted_connections(), 1, "{product:?}");
    }
}

#[tokio::test]
async fn an_empty_or_half_written_file_keeps_the_last_good_token() {
    let keeps = async |product| {
        let (token, path, _dir) = token_file().await;
        let scene = Scene::new(product, &token, |_| false).await;
        for (content, complaint) in [("", "empty"), (&SECOND[..20], "cut short")] {
            fs::write(&path, content).unwrap();
            until(complaint, || token.health().last_error().is_some_and(|e| e.contains(complaint)))
                .await;
            scene.assert_sends(&[FIRST]).await;
        }
        fs::write(&path, SECOND).unwrap();
        until("it recovers", || token.health().last_error().is_none()).await;
        scene.assert_sends(&[SECOND]).await;
    };
    futures_util::future::join_all(PRODUCTS.map(keeps)).await;
}

#[tokio::test]
async fn a_dead_token_makes_the_client_read_the_file_and_retry() {
    for product in PRODUCTS {
        let (token, path, _dir) = token_file().await;
        // Written only as the refusal leaves, so the watcher has had no time to settle.
        let scene = Scene::new(product, &token, move |sent| {
            CertDir::replace(&path, SECOND);
            sent == FIRST
        });
        let (outcome, mut sent) = scene.await.write().await;
        outcome.unwrap();
        sent.dedup();
        assert_eq!(sent, [FIRST, SECOND], "{product:?}");
    }
}

#[tokio::test]
async fn a_dead_token_that_has_not_changed_is_not_retried() {
    for product in PRODUCTS {
        let (token, _path, _dir) = token_file().await;
        let sent = Scene::new(product, &token, |_| true).await.sent_in_vain().await;
        assert_eq!(sent, vec![FIRST; product.first_tries()], "{product:?}");
    }
}

#[tokio::test]
async fn a_dead_token_is_retried_only_once() {
    for product in PRODUCTS {
        let (token, sender) = Token::pushed("app", FIRST).unwrap();
        let refusals = AtomicUsize::new(0);
        let scene = Scene::new(product, &token, move |_| {
            sender.set(format!("token-{}", refusals.fetch_add(1, Relaxed)), None).unwrap();
            true
        });
        let expected = &[FIRST, "token-0", "token-1"][..=product.first_tries()];
        assert_eq!(scene.await.sent_in_vain().await, expected, "{product:?}");
    }
}

#[test]
fn metrics_show_expiry_and_renewals_but_no_secret() {
    let (token, sender) = Token::pushed("app", FIRST).unwrap();
    let collector = Collector::new().token(&token);
    let value = |name: &str, label: &str| {
        let text = collector.text();
        let start = format!("freshtls_{name}{{identity=\"app\"");
        let line = text.lines().find(|line| line.starts_with(&start) && line.contains(label))?;
        line.rsplit(' ').next().unwrap().parse::<i64>().ok()
    };
    assert_eq!(value("token_not_after_timestamp_seconds", ""), None);

    sender.set(SECOND, Some(Timestamp::from_unix(2_000_000_000))).unwrap();
    sender.set(SECOND, Some(Timestamp::from_unix(2_000_000_060))).unwrap();
    assert_eq!(value("last_renewal_successful", ""), Some(1));
    sender.set("", None).unwrap_err();
    assert_eq!(value("token_not_after_timestamp_seconds", ""), Some(2_000_000_060));
    assert_eq!(value("renewals_total", "changed"), Some(2));
    assert_eq!(value("renewals_total", "failed"), Some(1));
    assert_eq!(value("last_renewal_successful", ""), Some(0));
    assert!(!format!("{} {token:?} {sender:?}", collector.text()).contains(SECOND));
}

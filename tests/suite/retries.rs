//! Corners of the retry rule: what must not be sent again, and how long a call may take.

use std::time::Duration;

use freshtls::http::{Client, Method, Request};
use freshtls::testing::{Answer, Authority, CertDir, Leaf, Seen, Speaks, StandIn, Writer};
use freshtls::{Consul, ErrorKind, Keyloader, Nomad, Options, Token, Vault};

use crate::support::soon;

async fn identity(ca: &Authority) -> (Keyloader, CertDir) {
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    (Keyloader::builder(dir.files()).start().await.unwrap(), dir)
}

#[tokio::test]
async fn a_redirect_that_is_not_a_standbys_reaches_the_caller_and_repeats_no_write() {
    let ca = Authority::new("ca");
    let redirect = async |seen: Seen| {
        let prefix = if seen.target == "/jobs" { "/v2" } else { "" };
        let location =
            format!("https://{}{prefix}{}", seen.headers["host"].to_str().unwrap(), seen.target);
        Answer::error(307, "").header("location", &location)
    };
    let server = StandIn::builder(Speaks::Http1, &ca).handler(redirect).start().await;
    let (keys, _dir) = identity(&ca).await;
    let client = Client::builder(&keys, server.url()).build().unwrap();
    for path in ["/jobs", "/itself"] {
        let response = client.send(Request::post(path).body(String::new()).unwrap()).await.unwrap();
        assert_eq!((response.status().as_u16(), server.take_seen().len()), (307, 1));
    }
}

#[tokio::test]
async fn a_token_on_the_request_beats_the_clients_and_stays_out_of_errors() {
    let ca = Authority::new("ca");
    let echo =
        async |seen: Seen| Answer::error(404, seen.headers["x-vault-token"].to_str().unwrap());
    let server = StandIn::builder(Speaks::Http1, &ca).handler(echo).start().await;
    let (keys, _dir) = identity(&ca).await;
    let vault =
        Vault::builder(&keys, server.url()).token(Token::fixed("parent").unwrap()).build().unwrap();
    let revoke =
        vault.request(Method::POST, "auth/token/revoke-self").header("X-Vault-Token", "child");
    assert!(revoke.send().await.unwrap_err().to_string().ends_with("<token>"));
    assert_eq!(server.seen()[0].headers["x-vault-token"], "child");
    assert!(vault.read::<()>("x").await.unwrap_err().to_string().ends_with("<token>"));
}

#[tokio::test]
async fn a_get_marked_at_most_once_is_not_sent_again() {
    let ca = Authority::new("ca");
    let server =
        StandIn::builder(Speaks::Http1, &ca).handler(async |_| Answer::hang_up()).start().await;
    let (keys, _dir) = identity(&ca).await;
    let vault = Vault::builder(&keys, server.url()).build().unwrap();
    let error =
        vault.request(Method::GET, "database/creds/app").at_most_once().send().await.unwrap_err();
    assert_eq!((error.may_have_been_processed(), server.seen().len()), (true, 1));
}

#[tokio::test]
async fn a_blocking_query_is_not_moved_to_another_server_during_its_wait() {
    let ca = Authority::new("ca");
    let silent =
        StandIn::builder(Speaks::Http1, &ca).handler(|_| std::future::pending()).start().await;
    let other = StandIn::builder(Speaks::Http1, &ca).start().await;
    let (keys, _dir) = identity(&ca).await;
    let options = Options::new().timeout(Duration::from_secs(3));
    let client =
        Client::builder(&keys, silent.url()).address(other.url()).options(options).build().unwrap();
    assert_eq!(
        client.get("/v1/kv/a?index=5&wait=10m").await.unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    assert_eq!((silent.seen().len(), other.seen().len()), (1, 0));
}

#[tokio::test]
async fn a_silent_consul_delays_only_the_first_call_to_a_listed_nomad_server() {
    let ca = Authority::new("ca");
    let catalog =
        StandIn::builder(Speaks::Http1, &ca).handler(|_| std::future::pending()).start().await;
    let server = StandIn::builder(Speaks::NomadRpc, &ca).start().await;
    let (keys, _dir) = identity(&ca).await;
    let consul = Consul::builder(&keys, catalog.url()).build().unwrap();
    let builder = Nomad::builder(&keys).discover(&consul).address(server.address().to_string());
    let nomad = builder.options(Options::new().timeout(Duration::from_secs(4))).build().unwrap();
    for _ in 0..3 {
        nomad.ping().await.unwrap();
    }
    assert_eq!((catalog.seen().len(), server.seen().len()), (1, 3));
}

#[tokio::test]
async fn the_questions_after_a_denial_count_towards_the_timeout() {
    let ca = Authority::new("ca");
    let deny_then_stall = async |seen: Seen| match seen.target.as_str() {
        "Job.List" => Answer::error(403, "Permission denied"),
        _ => std::future::pending().await,
    };
    let server = StandIn::builder(Speaks::NomadRpc, &ca).handler(deny_then_stall).start().await;
    let (keys, _dir) = identity(&ca).await;
    let options = Options::new().timeout(Duration::from_secs(1));
    let nomad = Nomad::builder(&keys)
        .address(server.address().to_string())
        .options(options)
        .build()
        .unwrap();
    assert_eq!(soon(nomad.jobs().into_future()).await.unwrap_err().kind(), ErrorKind::TimedOut);
}

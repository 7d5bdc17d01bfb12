//! What a program learns of its calls and tokens. Stand-ins play servers that are not packaged.

use std::io::Write;
use std::sync::{Arc, Mutex};

use freshtls::config::{Product, Settings};
use freshtls::consul::ServiceDefinition;
use freshtls::metrics::Collector;
use freshtls::testing::{Answer, Authority, CertDir, Leaf, Seen, Speaks, StandIn, Writer};
use freshtls::{Consul, ErrorKind, Keyloader, Token, Vault};
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use tracing_subscriber::fmt::format::FmtSpan;

struct Rig {
    ca: Authority,
    dir: CertDir,
    keys: Keyloader,
    server: StandIn,
}

async fn rig(answer: impl Fn(Seen) -> Answer + Send + Sync + 'static) -> Rig {
    let ca = Authority::new("ca");
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    let server =
        StandIn::builder(Speaks::Http2, &ca).handler(move |seen| std::future::ready(answer(seen)));
    Rig {
        keys: Keyloader::builder(dir.files()).start().await.unwrap(),
        server: server.start().await,
        ca,
        dir,
    }
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn a_call_has_a_span_and_a_count_and_carries_its_own_headers() {
    // With a single subscriber, tracing lets a thread that has none disable a call site.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let log = Log::default();
    let written = log.clone();
    let logs = tracing_subscriber::fmt()
        .with_span_events(FmtSpan::CLOSE)
        .with_writer(move || written.clone());
    let _logs = tracing::subscriber::set_default(logs.finish());
    let rig =
        rig(
            |seen| {
                if seen.method == "GET" { Answer::json("x") } else { Answer::error(400, "too big") }
            },
        )
        .await;
    let consul = Consul::builder(&rig.keys, rig.server.url())
        .token(Token::fixed("hunter2").unwrap())
        .build()
        .unwrap();
    let context =
        [("traceparent".parse().unwrap(), "00-abc".parse().unwrap())].into_iter().collect();
    consul.with_headers(context).leader().await.unwrap();
    let error = consul.kv_put("hunter2", "hunter2").await.unwrap_err();
    assert_eq!((error.server_message(), error.is_transient()), (Some("too big"), false));
    assert_eq!(
        Vec::from_iter(
            rig.server.seen().iter().map(|seen| seen.headers.contains_key("traceparent"))
        ),
        [true, false]
    );

    let (log, address) =
        (String::from_utf8(log.0.lock().unwrap().clone()).unwrap(), rig.server.address());
    let span = format!(
        "call{{method=\"PUT\" endpoint=\"kv\" identity=\"default\" server={address} outcome=\"rejected\"}}"
    );
    assert!(log.contains(&span) && !log.contains("hunter2"), "{log}");
    let page = Collector::new().keyloader(&rig.keys).text();
    for outcome in ["ok", "rejected"] {
        assert!(page.contains(&format!("freshtls_calls_total{{identity=\"default\",server=\"{address}\",outcome=\"{outcome}\"}} 1")), "{page}");
    }
}

#[tokio::test]
async fn a_write_that_consul_sheds_is_sent_again_and_another_503_is_not() {
    let shed = std::sync::atomic::AtomicBool::new(false);
    let rig = rig(move |seen| match seen.target.as_str() {
        "/v1/kv/other" => Answer::error(503, "transport is closing").header("retry-after", "7"),
        _ if shed.swap(true, std::sync::atomic::Ordering::Relaxed) => Answer::json(true),
        _ => Answer::error(
            503,
            "rate limit exceeded for operation that can only be performed by the leader",
        ),
    })
    .await;
    let consul = Consul::builder(&rig.keys, rig.server.url()).build().unwrap();
    consul.kv_put("a", "1").await.unwrap();
    let error = consul.kv_put("other", "1").await.unwrap_err();
    assert!(error.is_transient() && error.may_have_been_processed());
    assert_eq!((error.retry_after().unwrap().as_secs(), rig.server.seen().len()), (7, 3));
}

#[tokio::test]
async fn a_bare_denial_is_a_dead_token_and_its_owner_hears_of_it() {
    let rig =
        rig(|seen| match (seen.headers["x-vault-token"].to_str().unwrap(), seen.target.as_str()) {
            ("alive", "/v1/secret/a" | "/v1/auth/token/lookup-self") => {
                Answer::json(json!({"data": 1}))
            }
            _ => Answer::error(403, r#"{"errors":["permission denied"]}"#),
        })
        .await;
    let (token, sender) = Token::pushed("bao", "dead").unwrap();
    let vault = Vault::builder(&rig.keys, rig.server.url()).token(token.clone()).build().unwrap();
    assert_eq!(vault.read::<u8>("secret/a").await.unwrap_err().kind(), ErrorKind::TokenDead);
    sender.refused().await;
    sender.report_failure("the broker is down");
    assert!(token.health().last_error().unwrap().contains("the broker is down"));

    let mut changes = token.subscribe();
    let (read, _) = tokio::join!(vault.read::<u8>("secret/a"), async {
        sender.refused().await;
        sender.set("alive", None).unwrap()
    });
    assert_eq!(
        (read.unwrap().unwrap().data, changes.changed().await.expose_secret()),
        (1, "alive")
    );
    assert_eq!(vault.read::<u8>("secret/b").await.unwrap_err().kind(), ErrorKind::TokenTooWeak);
}

#[tokio::test]
async fn a_login_that_is_quoted_back_stays_out_of_the_error() {
    let rig = rig(|seen| Answer::error(400, &String::from_utf8_lossy(&seen.body))).await;
    let login = Vault::builder(&rig.keys, rig.server.url())
        .build()
        .unwrap()
        .login("radius")
        .field("password", "hunter2");
    let shown = format!("{login:?} {:?}", login.clone().start().await.unwrap_err());
    assert!(shown.contains("auth/radius") && !shown.contains("hunter2"), "{shown}");
}

#[tokio::test]
async fn a_service_is_removed_although_it_cannot_be_registered_once_more() {
    let seen_so_far = Mutex::new(Vec::<String>::new());
    let rig = rig(move |seen| {
        let mut all = seen_so_far.lock().unwrap();
        let count = |part| all.iter().filter(|target| target.contains(part)).count();
        let answer = match seen.target.as_str() {
            target if target.contains("/register") && count("/register") > 0 => {
                Answer::error(400, "no")
            }
            "/v1/catalog/service/web" if count("/deregister") == 0 => {
                Answer::json(json!([{"Node": "n", "ServiceID": "web"}]))
            }
            _ => Answer::json(Value::Null),
        };
        all.push(seen.target);
        answer
    })
    .await;
    let consul = Consul::builder(&rig.keys, rig.server.url()).build().unwrap();
    consul
        .keep_registered(ServiceDefinition::new("web"))
        .start()
        .await
        .unwrap()
        .deregister()
        .await
        .unwrap();
    assert!(rig.server.seen().iter().any(|seen| seen.target == "/v1/agent/service/deregister/web"));
}

#[tokio::test]
async fn a_writer_learns_the_generation_of_its_files_although_the_watcher_won() {
    let rig = rig(|_| Answer::json(1)).await;
    let (next, mut changes) = (rig.ca.issue(Leaf::client()), rig.keys.subscribe());
    rig.dir.rotate(&next);
    changes.changed().await;
    rig.keys.reload().await.unwrap();
    assert_eq!(rig.keys.current().leaf(), Some(next.certificate()));
}

#[tokio::test]
async fn the_librarys_advice_names_no_flag() {
    let rig = rig(|_| Answer::error(403, "Permission denied")).await;
    let builder = || Consul::builder(&rig.keys, rig.server.url());
    for (consul, says) in
        [(builder(), "send a token"), (builder().server_name("other"), "verify it as")]
    {
        let error = consul.build().unwrap().leader().await.unwrap_err().to_string();
        assert!(error.contains(says) && !error.contains("--"), "{error}");
    }
}

#[test]
fn openbaos_variables_count_unless_vaults_name_another_server() {
    let resolve = |more: &[(&str, &str)]| {
        let all = [&[("BAO_ADDR", "https://bao:8200"), ("BAO_TOKEN", "t")], more].concat();
        let found = Settings::from_vars(all).resolve(Product::Vault).unwrap();
        (found.addresses[0].clone(), found.token.is_some())
    };
    assert_eq!(resolve(&[]), ("https://bao:8200".into(), true));
    assert_eq!(
        resolve(&[("VAULT_ADDR", "https://vault:8200")]),
        ("https://vault:8200".into(), false)
    );
}

#[test]
fn openbaos_variables_win_where_only_openbao_is_named() {
    let ca_with = |address| {
        let all = [(address, "https://a:8200"), ("BAO_CACERT", "/bao"), ("VAULT_CACERT", "/vault")];
        format!("{:?}", Settings::from_vars(all).resolve(Product::Vault).unwrap())
    };
    assert!(ca_with("BAO_ADDR").contains("/bao") && ca_with("VAULT_ADDR").contains("/vault"));
}

#[tokio::test]
async fn the_words_of_todays_consul_for_a_lost_leader_are_known() {
    let rig = rig(|seen| Answer::error(500, std::str::from_utf8(&seen.body).unwrap())).await;
    let once = freshtls::Options::new().retry_window(std::time::Duration::ZERO);
    let consul =
        Consul::builder(&rig.keys, rig.server.url()).options(once.clone()).build().unwrap();
    let vault = Vault::builder(&rig.keys, rig.server.url()).options(once).build().unwrap();
    for (words, may_have_acted) in [
        ("Raft leader not found in server lookup mapping", false),
        ("rpc error making call: Remote DC has no server currently reachable", false),
        ("rpc error making call: i/o deadline reached", true),
        ("raft apply failed: leadership transfer in progress", true),
    ] {
        let put = freshtls::http::Method::PUT;
        let error = consul.request(put.clone(), "kv/a").body(words).send().await.unwrap_err();
        assert!(
            error.is_transient() && error.may_have_been_processed() == may_have_acted,
            "{error}"
        );
        let error = vault.request(put, "consul/creds/a").body(words).send().await.unwrap_err();
        assert!(error.is_transient() && error.may_have_been_processed(), "{error}");
    }
}

#[tokio::test]
async fn a_query_says_when_consul_has_left_results_out() {
    let rig = rig(|seen| {
        let is_filtered = seen.target.contains("tag=").to_string();
        Answer::json(json!([])).header("x-consul-results-filtered-by-acls", &is_filtered)
    })
    .await;
    let consul = Consul::builder(&rig.keys, rig.server.url()).build().unwrap();
    let all = consul.query::<Vec<Value>>("catalog/nodes");
    assert!(all.clone().tag("a").indexed().await.unwrap().is_filtered);
    assert!(!all.indexed().await.unwrap().is_filtered);
}

#[tokio::test]
async fn a_check_from_a_config_file_warns_no_sooner_than_it_turns_critical() {
    let rig = rig(|_| Answer::json(())).await;
    let check = r#"check { ttl = "1s", failures_before_critical = 3 }"#;
    let file = format!("service {{ name = \"web\"\n{check} }}");
    let service = ServiceDefinition::parse_all(file.as_bytes()).unwrap().remove(0);
    let consul = Consul::builder(&rig.keys, rig.server.url()).build().unwrap();
    consul.register_service(&service).await.unwrap();
    let sent: Value = serde_json::from_slice(&rig.server.seen()[0].body).unwrap();
    assert_eq!(sent["Checks"][0]["FailuresBeforeWarning"], 3);
}

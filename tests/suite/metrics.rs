//! What a scrape says.

use freshtls::metrics::Collector;

use crate::server::{Reply, Wire};
use crate::support::{World, metric};

#[tokio::test]
async fn the_expiry_gauge_follows_a_rotation_and_leaves_no_old_series() {
    let world = World::new(Wire::Http1).await;
    let collector = Collector::new().keyloader(&world.keys);
    let lines = collector.text().lines().count();
    let mut old = world.first.clone();
    for (lifetime, generation) in [(900, 2), (300, 3)] {
        let next = world.issue_valid(-10, lifetime);
        world.dir.rotate(&next);
        world.keys.reload().await.unwrap();
        assert_eq!(
            metric(&world.keys, "cert_not_after_timestamp_seconds", "leaf"),
            next.certificate().not_after().unix()
        );
        let left = metric(&world.keys, "cert_expires_in_seconds", "");
        assert!((lifetime - 60..=lifetime).contains(&left), "{left}");
        assert_eq!(metric(&world.keys, "generation", ""), generation);
        assert_eq!(metric(&world.keys, "reloads_total", "changed"), generation - 1);
        let text = collector.text();
        assert_eq!((text.matches(next.serial()).count(), text.matches(&old).count()), (1, 0));
        assert_eq!(text.lines().count(), lines);
        old = next.serial().into();
    }
}

#[tokio::test]
async fn connections_on_an_old_certificate_show_as_draining() {
    let world = World::new(Wire::Http2).await;
    let caller = world.caller();
    let states = || ["current", "draining"].map(|state| metric(&world.keys, "connections", state));
    let _held = world.begin(&caller, Reply::Hold).await;
    assert_eq!(states(), [1, 0]);
    world.rotate().await;
    assert_eq!(states(), [0, 1]);
    caller.read().await.unwrap();
    assert_eq!(states(), [1, 1]);
    assert_eq!(metric(&world.keys, "handshakes_total", "ok"), 2);
}

#[tokio::test]
async fn an_odd_identity_name_stays_text() {
    let world = World::with(Wire::Http1, |keys| keys.name("a\"} 1\nforged{b=\"\\")).await;
    let text = Collector::new().keyloader(&world.keys).text();
    assert!(text.lines().all(|line| line.starts_with(['#', 'f']) && !line.starts_with("forged")));
    let line = text.lines().find(|line| line.starts_with("freshtls_generation")).unwrap();
    let label = line.strip_prefix("freshtls_generation{identity=").unwrap().strip_suffix("} 1");
    // Prometheus's three escapes are JSON's too.
    assert_eq!(serde_json::from_str::<String>(label.unwrap()).unwrap(), world.keys.name());
}

#[tokio::test]
async fn namesakes_are_all_exported_and_a_clone_only_once() {
    let first = World::with(Wire::Http1, |keys| keys.name("a")).await;
    let second = World::with(Wire::Http1, |keys| keys.name("a")).await;
    let third = World::with(Wire::Http1, |keys| keys.name("a#2")).await;
    let tokens = ["one", "two"].map(|secret| freshtls::Token::fixed(secret.to_owned()).unwrap());
    let mut collector = Collector::new();
    for _ in 0..2 {
        collector = collector.keyloader(&first.keys).keyloader(&second.keys).keyloader(&third.keys);
        collector = collector.token(&tokens[0]).token(&tokens[1].clone());
    }
    let text = collector.text();
    let series = |name| Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix(name)));
    let certificates = series("freshtls_cert_info{identity=");
    assert_eq!(certificates.len(), 3, "{text}");
    for (label, world) in [("a", &first), ("a#3", &second), ("a#2", &third)] {
        let start = format!("\"{label}\",serial=\"{}\"", world.first);
        assert!(certificates.iter().any(|line| line.starts_with(&start)), "{start} in {text}");
    }
    assert_eq!(
        series("freshtls_last_renewal_successful{identity="),
        [r#""fixed",kind="token"} 1"#, r#""fixed#2",kind="token"} 1"#]
    );
}

//! The alert rules, on the series that a running `renew` exports in each kind of trouble.

use std::collections::BTreeMap;

use freshtls::Timestamp;
use rustix::process::Signal;
use serde_json::json;

use super::rig::{APPROLE_KEYS, Daemon, Rig};
use crate::monitoring::promtool;
use crate::support::*;

/// The first page that has `line`.
async fn scrape(daemon: &Daemon, line: &str) -> String {
    eventually(&format!("the metrics have {line}"), async || {
        let page = daemon.metrics().await?;
        if page.contains(line) { Ok(page) } else { Err(page + &daemon.running.log()) }
    })
    .await
}

/// Has Prometheus scrape `pages` a minute apart, and the last one from then on. An empty one is a
/// scrape that fails. Asserts which alerts fire after `minutes`, while the loop runs or has stalled.
async fn assert_firing(rig: &Rig, pages: &[&str], minutes: u32, is_stalled: bool, alerts: &[&str]) {
    // promtool's clock begins at 0.
    let now = Timestamp::now().unix();
    let mut series: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for minute in 0..=minutes {
        let page = pages[(minute as usize).min(pages.len() - 1)];
        let up = series.entry("up{job=\"freshtls-renew\"}".into()).or_default();
        up.push(u8::from(!page.is_empty()).to_string());
        for line in page.lines().filter(|line| !line.starts_with('#')) {
            let (name, value) = line.rsplit_once(' ').unwrap();
            let mut value: i64 = value.parse().unwrap();
            if name.contains("last_plan") && !is_stalled {
                value += i64::from(minute) * 60;
            }
            if name.contains("_timestamp_seconds") {
                value -= now;
            }
            let values = series.entry(name.into()).or_default();
            values.resize(minute as usize, "_".into());
            values.push(value.to_string());
        }
    }
    let mut input = Vec::new();
    for (name, values) in series {
        input.push(json!({"series": name, "values": values.join(" ")}));
    }
    let mut samples = Vec::new();
    for alert in alerts {
        samples.push(json!({"labels": format!("{{alertname=\"Freshtls{alert}\"}}"), "value": 1}));
    }
    let firing = json!({
        "expr": "group by (alertname) (ALERTS{alertstate=\"firing\"})",
        "eval_time": format!("{minutes}m"),
        "exp_samples": samples,
    });
    let rules = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/alerts.yml");
    let test = json!({"interval": "1m", "input_series": input, "promql_expr_test": [firing]});
    rig.write("alerts.json", &json!({"rule_files": [rules], "tests": [test]}).to_string());
    promtool(&["test", "rules", rig.path("alerts.json").to_str().unwrap()], "").await;
}

const CONFIRMED: &str = "freshtls_renew_confirmed{identity=\"out.test\"} 1";

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn time_alone_brings_the_alerts_of_a_renewal_that_does_not_come() {
    let rig = Rig::new().await;
    rig.set_role(json!({"ttl": "1h"})).await;
    rig.write_config(&["out"], "");
    let daemon = Daemon::start(&mut rig.renew("--config renew.toml"));
    let page = scrape(&daemon, CONFIRMED).await;
    promtool(&["check", "metrics"], &page).await;

    assert_firing(&rig, &[&page], 41, false, &[]).await;
    assert_firing(&rig, &[&page], 47, false, &["RenewLate"]).await;
    assert_firing(&rig, &[&page], 59, false, &["RenewLate", "RenewalOverdue"]).await;
    // The root lasts for a day.
    assert_firing(&rig, &[&page], 23 * 60, false, &["RenewLate", "RenewalOverdue", "CaNearExpiry"])
        .await;
    assert_firing(&rig, &[&page], 6, true, &["RenewStalled"]).await;
    assert_firing(&rig, &[&page, ""], 2, false, &["RenewDown"]).await;

    rig.write("renew.toml", "[[certificate]]\n");
    daemon.running.signal(Signal::HUP);
    let page = scrape(&daemon, "freshtls_renew_last_reload_successful 0").await;
    assert_firing(&rig, &[&page], 2, false, &["RenewConfigFailing"]).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_dead_secret_a_failing_command_and_a_refusal_each_have_an_alert() {
    let rig = Rig::new().await;
    rig.set_role(json!({"ttl": "1h"})).await;
    rig.write_config(&["out"], "");
    rig.once("--config renew.toml", 0, &[]).await;
    rig.allow_approle(json!({})).await;
    rig.write("secret-id", "dead");
    let try_on = format!("try_on = {:?}\nca = {:?}\n", rig.vault.url(), rig.bootstrap.ca());
    for (keys, flags, line, minutes, alerts) in [
        (
            APPROLE_KEYS,
            "",
            "successful{identity=\"out.test\",step=\"login\"} 0",
            6,
            &["RenewStepFailing"][..],
        ),
        (
            "exec = \"/bin/false\"\n",
            "--force",
            "successful{identity=\"out.test\",step=\"signal\"} 0",
            3,
            &["RenewNotServed"],
        ),
        // Vault's listener has not loaded the mount's root.
        (
            &try_on,
            "--force",
            "freshtls_cert_refused{identity=\"out.test\"} 1",
            0,
            &["CertificateRefused"],
        ),
    ] {
        rig.write_config(&["out"], keys);
        let mut daemon = Daemon::start(&mut rig.renew(&format!("--config renew.toml {flags}")));
        assert_firing(&rig, &[&scrape(&daemon, line).await], minutes, false, alerts).await;
        daemon.running.terminate().await;
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_rollback_has_an_alert() {
    let mut rig = Rig::new().await;
    rig.restart_vault_with_all_roots().await;
    let (cert, key) = (rig.vault.identity.cert(), rig.vault.identity.key());
    let reload = format!(
        "cat out/cert.pem > {cert:?}; cat out/key.pem > {key:?}; kill -HUP $(cat {:?})",
        rig.vault.process.pid_file()
    );
    rig.write("reload", &reload);
    let process = format!(
        "exec = \"/bin/sh reload\"\nverify = {:?}\nverify_timeout = \"3s\"\nca = {:?}\n",
        rig.vault.url(),
        rig.bootstrap.ca()
    );
    rig.write_config(&["out"], &format!("{process}alt_name = \"127.0.0.1\"\n"));
    let daemon = Daemon::start(rig.renew("--config renew.toml").env("PATH", "/usr/bin:/bin"));
    let before = scrape(&daemon, CONFIRMED).await;

    // Without its address, no client can verify Vault.
    rig.write_config(&["out"], &process);
    daemon.running.signal(Signal::HUP);
    let after = scrape(&daemon, "step=\"roll_back\",result=\"done\"} 1").await;
    assert_firing(&rig, &[&before, &after], 1, false, &["RenewRolledBack"]).await;
}

//! The dashboard's queries, against a Prometheus that scrapes processes in each kind of trouble.

use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::renew::rig::{Rig, WEB};
use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn each_panel_shows_what_a_fleet_in_trouble_exports() {
    let (rig, ca) = (Rig::new().await, Authority::new("second"));
    let [refused, broken] =
        [(); 2].map(|()| CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem()));
    let (stale, strict) = (
        StandIn::builder(Speaks::Http1, &ca).start().await,
        StandIn::builder(Speaks::Http1, &ca).start().await,
    );
    strict.reconfigure(&ca.issue(Leaf::server()), &Authority::new("other").root_pem());
    let targets = [(); 4].map(|()| format!("127.0.0.1:{}", free_port()));
    let served = refused.cert().display().to_string();
    let commands = [
        rig.renew(&format!("{WEB} --exec false")),
        with_files(&["call", "consul", "/", "--address", &strict.url(), "--every", "1s"], &refused),
        with_files(&["proxy", "--listen", "127.0.0.1:0", "--to", &stale.url()], &broken),
        with_files(
            &["check", "--connect", &stale.url(), "--serves", &served, "--every", "1s"],
            &refused,
        ),
    ];
    let mut running = Vec::new();
    for (mut command, address) in commands.into_iter().zip(&targets) {
        command.args(["--metrics", address]).stdout(std::process::Stdio::null());
        running.push(Running::start(&mut command));
    }
    running[2].logged("listens on", 1).await;
    CertDir::replace(broken.cert(), "garbage");

    let job = json!({"job_name": "fleet", "scrape_interval": "1s", "static_configs": [{"targets": targets}]});
    rig.write("prometheus.yml", &json!({"scrape_configs": [job]}).to_string());
    let address = format!("127.0.0.1:{}", free_port());
    let mut prometheus = Command::new("prometheus");
    prometheus.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
    prometheus.arg(format!("--web.listen-address={address}")).current_dir(rig.path(""));
    let _prometheus = Running::start(prometheus.kill_on_drop(true));

    let dashboard: Value =
        serde_json::from_str(include_str!("../../deploy/dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    assert!(panels.len() > 10);
    for panel in panels {
        let title = panel["title"].as_str().unwrap();
        let query = format!("query={}", panel["targets"][0]["expr"].as_str().unwrap());
        let url = format!("http://{address}/api/v1/query");
        eventually(title, async || {
            let reply = curl(&["--data-urlencode", &query, &url]).await?;
            let rows = serde_json::from_str::<Value>(&reply).unwrap()["data"]["result"].take();
            let has = |label: &str, value| {
                rows.as_array().unwrap().iter().any(|row| row["metric"][label] == value)
            };
            let is_right = match title {
                _ if panel["type"] == "stat" => rows[0]["value"][1] == "1",
                "Certificates by issuer" => has("issuer", "CN=first") && has("issuer", "CN=second"),
                "Refused" => has("instance", &targets[1]),
                "Stale" => has("fault", "stale"),
                "Failing steps of renew" => has("step", "signal"),
                _ => rows[0].is_object(),
            };
            is_right.then_some(()).ok_or(reply)
        })
        .await;
    }
}

//! The same read from a real Nomad server, over its HTTP API and over RPC.

use std::process::Command;
use std::time::{Duration, Instant};

use freshtls::{Keyloader, Nomad, Options};

use crate::measure::{CONCURRENCY, Chart, cpu_per_call};
use crate::rig::{Rig, Server, free_port};

#[derive(Clone)]
enum Reader {
    Http(freshtls::http::Client),
    Rpc(Nomad),
}

impl Reader {
    async fn read(self, calls: usize) -> Self {
        for _ in 0..calls {
            let leader: String = match &self {
                Self::Http(client) => {
                    let response = client.get("/v1/status/leader").await.unwrap();
                    serde_json::from_slice(&response.into_body().bytes(1 << 20).await.unwrap())
                        .unwrap()
                }
                Self::Rpc(nomad) => nomad.leader().await.unwrap(),
            };
            assert!(leader.starts_with("127.0.0.1:"));
        }
        self
    }
}

pub(crate) async fn run(rig: &Rig, chart: &mut Chart) {
    let [http, rpc, serf, nobody] = [(); 4].map(|()| free_port());
    let (cert, key, ca, data) =
        (rig.server.cert(), rig.server.key(), rig.server.ca(), rig.server.path().join("nomad"));
    let config = format!(
        r#"data_dir = {data:?} bind_addr = "127.0.0.1" disable_update_check = true log_level = "off"
        ports {{ http = {http} rpc = {rpc} serf = {serf} }}
        advertise {{ http = "127.0.0.1" rpc = "127.0.0.1" serf = "127.0.0.1" }}
        server {{ enabled = true bootstrap_expect = 1 num_schedulers = 1 }}
        consul {{ address = "127.0.0.1:{nobody}" auto_advertise = false server_auto_join = false }}
        tls {{ http = true rpc = true verify_server_hostname = true verify_https_client = true
               ca_file = {ca:?} cert_file = {cert:?} key_file = {key:?} }}"#
    );
    let mut command = Command::new("nomad");
    command
        .args(["agent", "-config"])
        .arg(rig.file("nomad.hcl", &config))
        .env("CHECKPOINT_DISABLE", "1");
    let _server = Server::start(&mut command, http).await;
    let keys = Keyloader::builder(rig.client.files()).start().await.unwrap();
    let patient = Options::new().retry_window(Duration::from_secs(30));
    let nomad =
        Nomad::builder(&keys).address(format!("127.0.0.1:{rpc}")).options(patient).build().unwrap();
    nomad.leader().await.unwrap();
    let client = freshtls::http::Client::builder(&keys, format!("https://127.0.0.1:{http}"))
        .build()
        .unwrap();
    let mut readers =
        [Reader::Http(client), Reader::Rpc(nomad)].map(|reader| vec![reader; CONCURRENCY]);

    let names = ["Nomad's HTTP API", "freshtls RPC"];
    let cpu = async |index: usize| cpu_per_call(1600, &mut readers[index], Reader::read).await;
    chart.compare("Nomad's leader: client CPU", &names, 60, cpu).await;
    let latency = async |index: usize| {
        let started = Instant::now();
        cpu_per_call(100 * CONCURRENCY, &mut readers[index], Reader::read).await;
        started.elapsed().as_secs_f64() * 1e6 / 100.0
    };
    chart.compare("Nomad's leader: mean latency", &names, 60, latency).await;
}

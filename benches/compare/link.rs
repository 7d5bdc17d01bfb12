//! A real Consul's snapshot, saved and restored through each proxy at a round trip of 50 ms.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use freshtls::{Consul, Keyloader};

use crate::contenders::Route;
use crate::measure::quantile;
use crate::rig::{Rig, Server};

pub(crate) const INSIDE: &str = "FRESHTLS_BENCH_LINK";

/// The link lives in a namespace, with which all its processes end.
pub(crate) fn run() {
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["--net", "--pid", "--fork", "--kill-child"]);
    command.arg(std::env::current_exe().unwrap()).env(INSIDE, "1");
    assert!(command.status().unwrap().success());
}

pub(crate) async fn run_inside() {
    assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
    let mut delay = Command::new("python3");
    delay.args(["-c", include_str!("delay.py")]).stdout(Stdio::piped());
    let mut delay = delay.spawn().unwrap();
    BufReader::new(delay.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let rig = Rig::start().await;
    let _consul = consul(&rig).await;

    let file = rig.server.path().join("snapshot").display().to_string();
    let route = Route { host: "192.0.2.2", ..Route::to(PORT) };
    for (title, arguments) in
        [("Saving", ["--output", &file]), ("Restoring", ["--upload-file", &file])]
    {
        let mut times = Vec::new();
        let mut names = Vec::new();
        for _ in 0..5 {
            // New ones, so that each pays for its handshakes and for TCP's slow start.
            let proxies;
            (names, proxies) = route.contenders(&rig).await;
            times.push(Vec::from_iter(proxies.iter().map(|proxy| seconds_for(proxy, arguments))));
        }
        let mib = std::fs::metadata(&file).unwrap().len() >> 20;
        println!("\n{title} a snapshot of {mib} MiB at a round trip of 50 ms");
        let median = |index: usize| quantile(times.iter().map(|round| round[index]).collect(), 0.5);
        for (index, name) in names.iter().enumerate() {
            println!("  {name:<22} {:.2}  ({:.2} s)", median(index) / median(0), median(index));
        }
    }
    delay.kill().unwrap();
    delay.wait().unwrap();
}

fn seconds_for(proxy: &Server, arguments: [&str; 2]) -> f64 {
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--silent", "--show-error", "--noproxy", "*", "--header", "Expect:"]);
    curl.args(arguments).arg(format!("http://127.0.0.1:{}/v1/snapshot", proxy.port));
    let began = Instant::now();
    assert!(curl.status().unwrap().success());
    began.elapsed().as_secs_f64()
}

async fn consul(rig: &Rig) -> Server {
    let (cert, key, ca) = (rig.server.cert(), rig.server.key(), rig.server.ca());
    let data = rig.server.path().join("consul");
    let config = format!(
        r#"server = true, bootstrap = true, data_dir = {data:?}, disable_update_check = true
        bind_addr = "127.0.0.1", client_addr = "0.0.0.0", ports {{ https = {PORT}, http = -1, dns = -1 }}
        cert_file = {cert:?}, key_file = {key:?}, ca_file = {ca:?}, verify_incoming = true
        performance {{ raft_multiplier = 1 }}"#
    );
    let config = rig.file("consul.hcl", &config);
    let server =
        Server::start(Command::new("consul").args(["agent", "-config-file"]).arg(config), PORT)
            .await;
    let keys = Keyloader::builder(rig.client.files()).start().await.unwrap();
    let patient = freshtls::Options::new().retry_window(Duration::from_secs(30));
    let consul = Consul::builder(&keys, format!("https://127.0.0.1:{PORT}")).options(patient);
    let consul = consul.build().unwrap();
    for number in 0..48 {
        let mut value = vec![0; 500 << 10];
        fastrand::fill(&mut value);
        consul
            .request(freshtls::http::Method::PUT, &format!("kv/{number}"))
            .body(value)
            .send()
            .await
            .unwrap();
    }
    server
}

const PORT: u16 = 8501;

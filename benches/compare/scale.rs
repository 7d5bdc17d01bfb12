//! Four kinds of work at a usual size and at ten times that. Cost should grow no faster.

use std::process::Command;
use std::time::Duration;

use bytes::Bytes;
use freshtls::testing::{Answer, Authority, CertDir, Leaf, Seen, Speaks, StandIn, Writer};
use freshtls::{Keyloader, Nomad};
use futures_util::future::join_all;

use crate::measure::{cpu_of, own_cpu, status_mib};
use crate::rig::Rig;

/// Each case gets a process of its own. Memory that earlier work has freed would make it look cheap.
pub(crate) fn run() {
    println!("\nScale: CPU, and growth of peak resident memory");
    for (work, usual) in [("identities", 100), ("connections", 1000), ("roots", 150), ("reply", 5)]
    {
        for size in [usual, usual * 10] {
            let mut child = Command::new(std::env::current_exe().unwrap());
            assert!(child.env(CASE, format!("{work} {size}")).status().unwrap().success());
        }
    }
}

/// Names the case that a child process measures.
pub(crate) const CASE: &str = "FRESHTLS_SCALE_CASE";

pub(crate) async fn run_case(rig: &Rig, case: &str) {
    let (work, size) = case.split_once(' ').unwrap();
    let size = size.parse().unwrap();
    match work {
        "identities" => identities(rig, size).await,
        "connections" => connections(rig, size).await,
        "roots" => roots(rig, size).await,
        _ => reply(rig, size as u32).await,
    }
}

async fn connections(rig: &Rig, count: usize) {
    let proxy = rig.freshtls_proxy().await;
    crate::proxy::idle_clients(&proxy, 1).await;
    let (cpu, memory) = (cpu_of(proxy.pid()), status_mib(proxy.pid(), "VmHWM:"));
    let _clients = crate::proxy::idle_clients(&proxy, count).await;
    report(
        format!("{count} proxy connections"),
        cpu_of(proxy.pid()) - cpu,
        status_mib(proxy.pid(), "VmHWM:") - memory,
    );
}

async fn roots(rig: &Rig, count: usize) {
    let bundle: String =
        (1..count).map(|number| Authority::new(&format!("Root {number}")).root_pem()).collect();
    let dir = CertDir::new(Writer::Rename, &rig.issued, &(bundle + &rig.ca.root_pem()));
    measured(format!("{count} roots: load and call"), async {
        let keys = Keyloader::builder(dir.files()).start().await.unwrap();
        let client = freshtls::http::Client::builder(&keys, rig.url()).build().unwrap();
        client.get("/").await.unwrap();
    })
    .await;
}

async fn identities(rig: &Rig, count: usize) {
    let dirs: Vec<_> =
        (0..count).map(|_| CertDir::new(Writer::Rename, &rig.issued, &rig.ca.root_pem())).collect();
    let next = rig.ca.issue(Leaf::client());
    let all = measured(format!("{count} identities: load, rotate"), async {
        let all = join_all(
            dirs.iter().map(async |dir| Keyloader::builder(dir.files()).start().await.unwrap()),
        )
        .await;
        let mut changes: Vec<_> = all.iter().map(Keyloader::subscribe).collect();
        dirs.iter().for_each(|dir| dir.rotate(&next));
        join_all(changes.iter_mut().map(|changes| changes.changed())).await;
        all
    })
    .await;
    let descriptors = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .filter_map(|entry| entry.ok()?.path().read_link().ok());
    let instances = descriptors.filter(|target| target.ends_with("anon_inode:inotify")).count();
    let before = own_cpu();
    tokio::time::sleep(Duration::from_secs(3)).await;
    println!(
        "    {} idle: {:.1}% of a core; inotify instances: {instances}",
        all.len(),
        (own_cpu() - before).as_secs_f64() / 0.03
    );
}

/// A list of 100-byte strings. The stand-in's CPU is in the figure too.
async fn reply(rig: &Rig, megabytes: u32) {
    let items = megabytes * 10_000;
    let chunk = Bytes::from([&[0xd9, 98][..], &[b'x'; 98]].concat().repeat(1000));
    let answer = move |_: Seen| {
        let head = Bytes::from([&[0xdd][..], &items.to_be_bytes()].concat());
        let chunks = std::iter::repeat_n(chunk.clone(), items as usize / 1000);
        std::future::ready(Answer::stream(futures_util::stream::iter(
            [head].into_iter().chain(chunks),
        )))
    };
    let server = StandIn::builder(Speaks::NomadRpc, &rig.ca).handler(answer).start().await;
    let keys = Keyloader::builder(rig.client.files()).start().await.unwrap();
    let nomad = Nomad::builder(&keys).address(server.address().to_string()).build().unwrap();
    let list =
        measured(format!("{megabytes} MB RPC reply"), nomad.call::<Vec<String>>("Job.List", &()))
            .await;
    assert_eq!(list.unwrap().len(), items as usize);
}

async fn measured<T>(what: String, work: impl Future<Output = T>) -> T {
    // Resets the peak.
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    let peak = || status_mib(std::process::id(), "VmHWM:");
    let (cpu, memory) = (own_cpu(), peak());
    let result = work.await;
    report(what, own_cpu() - cpu, peak() - memory);
    result
}

fn report(what: String, cpu: Duration, mib: f64) {
    println!("  {what:<32} {:>7.1} ms {mib:>6.1} MiB", cpu.as_secs_f64() * 1e3);
}

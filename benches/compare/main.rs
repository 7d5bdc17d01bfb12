//! The figures of docs/performance.md. `scripts/bench` installs what this needs and runs it.
//!
//! Arguments pick parts: `clients`, `nomad`, `proxy`, `inbound`, `burst`, `crowd`, `memory`, `link`,
//! `reload`, `scale`.

#![allow(clippy::unwrap_used)]

mod burst;
mod clients;
mod contenders;
mod crowd;
mod go;
mod inbound;
mod link;
mod measure;
mod memory;
mod nomad;
mod proxy;
mod reload;
mod rig;
mod scale;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let parts: Vec<_> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wanted = |part: &str| parts.is_empty() || parts.iter().any(|asked| asked == part);
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let limit = rustix::process::Rlimit { current: files, maximum: files };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();

    if std::env::var_os(link::INSIDE).is_some() {
        return link::run_inside().await;
    }
    let rig = rig::Rig::start().await;
    if let Ok(case) = std::env::var(scale::CASE) {
        return scale::run_case(&rig, &case).await;
    }
    let mut chart = measure::Chart::default();
    if wanted("clients") {
        clients::run(&rig, &mut chart).await;
    }
    if wanted("nomad") {
        nomad::run(&rig, &mut chart).await;
    }
    if wanted("proxy") {
        proxy::run(&rig, &mut chart).await;
    }
    if wanted("inbound") {
        inbound::run(&rig, &mut chart).await;
    }
    if wanted("burst") {
        burst::run(&rig).await;
    }
    if wanted("crowd") {
        crowd::run(&rig).await;
    }
    if wanted("memory") {
        memory::run(&rig).await;
    }
    if wanted("link") {
        link::run();
    }
    if wanted("reload") {
        reload::run(&rig).await;
    }
    if wanted("scale") {
        scale::run();
    }
    let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/performance.svg");
    std::fs::write(path, chart.svg()).unwrap();
    println!("\nThe chart is in {path}");
}

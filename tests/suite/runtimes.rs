//! Programs whose Tokio runtime ends, or that have none.

use std::sync::mpsc::channel;

use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};
use freshtls::{Fault, Keyloader, Token};
use tokio::runtime::{Builder, Runtime};

use crate::support::*;

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn files(ca: &Authority) -> CertDir {
    CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem())
}

#[test]
fn what_has_lost_its_runtime_shows_a_fault() {
    let (logs, dir) = (Logs::capture(), files(&Authority::new("root")));
    CertDir::replace(dir.path().join("token"), "secret");
    let keys = runtime().block_on(Keyloader::builder(dir.files()).start()).unwrap();
    let token = runtime().block_on(Token::from_file(dir.path().join("token"))).unwrap();
    assert_eq!(logs.count("ERROR"), 0, "a program that is exiting needs no alarm");

    keys.current();
    assert_eq!(logs.count("its reload task has stopped"), 1);
    for health in [keys.status().health().clone(), token.health()] {
        assert!(health.last_error().unwrap().contains("keep the Tokio runtime"), "{health:?}");
    }
    assert_eq!(metric(&keys, "last_reload_successful", ""), 0);
    assert_eq!(logs.count("its reload task has stopped"), 2);
}

#[test]
fn a_program_with_no_runtime_follows_rotations() {
    let ca = Authority::new("root");
    let elsewhere = Runtime::new().unwrap();
    let server = elsewhere.block_on(StandIn::builder(Speaks::Http1, &ca).start());

    let dir = files(&ca);
    let keys = Keyloader::builder(dir.files()).start_on_thread().unwrap();
    let client = keys.per_generation(|tls| {
        Ok(reqwest::blocking::Client::builder()
            .no_proxy()
            .tls_backend_preconfigured(tls)
            .build()?)
    });
    let (client, mut changes) = (client.unwrap(), keys.subscribe());
    for _ in 0..3 {
        let next = ca.issue(Leaf::client());
        dir.rotate(&next);
        elsewhere.block_on(soon(changes.changed()));
        client.current().unwrap().get(server.url()).send().unwrap();
        assert_eq!(server.last_serial().unwrap(), next.serial());
    }
    assert_eq!(keys.status().health().last_error(), None);
}

#[test]
fn the_thread_ends_with_the_last_clone() {
    // The thread keeps the subscriber of its starter, and this one keeps a sender.
    let (sender, ended) = channel::<()>();
    let subscriber = tracing_subscriber::fmt().with_writer(move || {
        let _ = &sender;
        std::io::sink()
    });
    let dir = files(&Authority::new("root"));
    let start = || Keyloader::builder(dir.files()).without_file_events().start_on_thread();
    let keys = tracing::subscriber::with_default(subscriber.finish(), start).unwrap();
    assert_eq!(ended.try_recv(), Err(std::sync::mpsc::TryRecvError::Empty));
    drop(keys);
    assert_eq!(ended.recv_timeout(secs(20)), Err(std::sync::mpsc::RecvTimeoutError::Disconnected));
}

#[tokio::test]
async fn a_start_on_a_thread_reports_bad_files_even_inside_a_runtime() {
    let dir = files(&Authority::new("root"));
    let missing = freshtls::Files::trust_only(dir.path().join("absent/ca.pem"));
    assert_eq!(Keyloader::builder(missing).start_on_thread().unwrap_err().fault(), Fault::Missing);
}

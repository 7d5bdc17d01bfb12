//! How long after the last write the server sees the new certificate, with no signal.

use std::io::Write;
use std::time::{Duration, Instant};

use freshtls::testing::{Authority, CertDir, Leaf, Writer};
use freshtls::{Files, Keyloader};

use crate::measure::{own_cpu, quantile};
use crate::rig::Rig;

pub(crate) async fn run(rig: &Rig) {
    busy_directory(rig).await;
    println!("\nLast write to the server seeing the new serial");
    for writer in Writer::ALL {
        let dir = CertDir::new(*writer, &rig.issued, &rig.ca.root_pem());
        let keys = Keyloader::builder(dir.files()).start().await.unwrap();
        let client = freshtls::http::Client::builder(&keys, rig.url()).build().unwrap();
        let mut delays = Vec::new();
        for _ in 0..21 {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(20..80))).await;
            let next = rig.ca.issue(Leaf::client());
            let serial = next.serial().replace(':', "").to_uppercase();
            dir.rotate(&next);
            let written = Instant::now();
            while client.get("/serial").await.unwrap().into_body().bytes(100).await.unwrap()
                != serial
            {
                assert!(written.elapsed() < Duration::from_secs(5));
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            delays.push(written.elapsed().as_secs_f64() * 1e3);
        }
        println!(
            "  {:<22} median {:.0} ms, worst {:.0} ms",
            format!("{writer:?}"),
            quantile(delays.clone(), 0.5),
            quantile(delays, 1.0)
        );
    }
}

/// A CA directory of 4,096 files, and a log beside the certificate that gets 200 lines a second.
async fn busy_directory(rig: &Rig) {
    let (dir, roots) = (
        CertDir::new(Writer::Rename, &rig.issued, &rig.ca.root_pem()),
        tempfile::tempdir().unwrap(),
    );
    for number in 0..4096 {
        std::fs::write(
            roots.path().join(format!("{number}.pem")),
            Authority::new(&format!("Root {number}")).root_pem(),
        )
        .unwrap();
    }
    let _keys =
        Keyloader::builder(Files::new(dir.cert(), dir.key(), roots.path())).start().await.unwrap();
    let mut log = std::fs::File::create(dir.cert().with_file_name("app.log")).unwrap();
    let (began, before) = (Instant::now(), own_cpu());
    while began.elapsed() < Duration::from_secs(5) {
        writeln!(log, "a line").unwrap();
        tokio::time::sleep(Duration::from_millis(4)).await;
    }
    let share = (own_cpu() - before).div_duration_f64(began.elapsed());
    println!("\nA CA directory of 4,096 files, and a busy log: {:.1}% of a core", share * 100.0);
}

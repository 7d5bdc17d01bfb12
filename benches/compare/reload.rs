//! How long after the last write the server sees the new certificate, with no signal.

use std::time::{Duration, Instant};

use freshtls::Keyloader;
use freshtls::testing::{CertDir, Leaf, Writer};

use crate::measure::quantile;
use crate::rig::Rig;

pub(crate) async fn run(rig: &Rig) {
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

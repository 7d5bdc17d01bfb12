//! `curl` through an inbound route, to a plain Consul.

use freshtls::Timestamp;
use freshtls::testing::{Authority, CertDir, Issued, Leaf, Writer};

use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn curl_gets_through_across_a_rotation_and_not_after_its_revocation() {
    let (ca, plain) = (Authority::new("ca"), free_port());
    let extra = format!("ports {{ http = {plain} }}");
    let config = ConsulConfig { acl: Acl::Off, extra: &extra, ..ConsulConfig::default() };
    let _consul = ConsulAgent::start_with(&Pki::new(), config).await;
    let files = |issued: &Issued| CertDir::new(Writer::Rename, issued, &ca.root_pem());
    let (web, other) = (ca.issue(Leaf::new("web.test")), ca.issue(Leaf::new("web.test")));
    let server = files(&ca.issue(Leaf::server()));
    let crl = server.path().join("crl.pem");
    let revoke = |revoked: &[&Issued]| {
        CertDir::replace(
            &crl,
            ca.crl(revoked, Timestamp::from_unix(Timestamp::now().unix() + 3600)),
        );
    };
    revoke(&[]);
    let (listen, to) =
        (format!("https://127.0.0.1:{}", free_port()), format!("http://127.0.0.1:{plain}"));
    let route = ["proxy", "--listen", &listen, "--to", &to, "--allow-peer", "web.test"];
    let proxy = Running::start(with_files(&route, &server).arg("--crl").arg(&crl));
    proxy.logged("listens on", 1).await;
    let ask = async |client: &Issued, version: &str| {
        let dir = files(client);
        let [cert, key, ca] =
            [dir.cert(), dir.key(), dir.ca()].map(|path| path.display().to_string());
        let url = format!("{listen}/v1/status/leader");
        curl(&[
            version,
            "--cert",
            &cert,
            "--key",
            &key,
            "--cacert",
            &ca,
            "-w",
            "HTTP/%{http_version} %{certs}",
            &url,
        ])
        .await
    };

    let next = ca.issue(Leaf::server());
    let presented = next.leaf_pem().trim();
    assert!(!ask(&web, "--http2").await.unwrap().contains(presented));
    server.rotate(&next);
    proxy.logged(next.serial(), 1).await;
    for (flag, version) in [("--http1.1", "HTTP/1.1 "), ("--http2", "HTTP/2 ")] {
        let said = ask(&web, flag).await.unwrap();
        assert!(
            said.starts_with("\"127.0.0.1:") && said.contains(version) && said.contains(presented),
            "{said}"
        );
    }
    revoke(&[&web]);
    // A call that overlaps the reload is logged as cut off, and not as refused.
    proxy.logged("generation=3", 1).await;
    assert!(ask(&web, "--http1.1").await.is_err());
    proxy.logged("is on a revocation list", 1).await;
    ask(&other, "--http2").await.unwrap();
}

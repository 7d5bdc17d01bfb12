//! `--discover` as a view of the fleet.

use std::time::Duration;

use freshtls::testing::Leaf;

use super::host::*;
use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn nodes_are_listed_by_expiry_and_an_auto_encrypt_client_blocks_no_rotation() {
    if !in_namespace("whole_host::fleet::nodes_are_listed_by_expiry_and_an_auto_encrypt_client_blocks_no_rotation").await {
        return;
    }
    let pki = Pki::new();
    let extra =
        "connect { enabled = true }\nauto_encrypt { allow_tls = true }\nports { grpc = 8502 }";
    let consul =
        ConsulAgent::start_with(&pki, ConsulConfig { acl: Acl::Off, extra, client_of: None }).await;
    let person = private(&pki, "person");
    let soonest = pki.identity("early");
    let leaf = Leaf::new("early").name("127.0.0.3").lifetime(Duration::from_secs(1800));
    soonest.rotate(&pki.issuer.issue(leaf));
    let automatic = format!("auto_encrypt {{ tls = true }}\nca_file = {:?}", person.ca());
    let _clients = [("automatic", 2, automatic), ("early", 3, soonest.hcl() + "\nverify_incoming = true")].map(|(name, host, tls)| {
        Process::start(Release::Current, "consul", &["agent", "-config-file=config.hcl"], |dir| {
            format!(
                "node_name = {name:?}\ndata_dir = {dir:?}\ndisable_update_check = true\n\
                 disable_host_node_id = true\nretry_join = [\"127.0.0.1\"]\nverify_outgoing = true\n\
                 bind_addr = \"127.0.0.{host}\"\nclient_addr = \"127.0.0.{host}\"\n\
                 ports {{ http = -1, dns = -1, https = 8501 }}\n{tls}"
            )
        })
    });
    let check = &mut with_files(&["check", "--discover", "--no-vault"], &person);
    check.arg("--trusts").arg(person.ca()).env("CONSUL_HTTP_ADDR", consul.url());
    let said = eventually("both clients have joined", async || {
        let ended = run(check).await;
        let has_both = ended.said.contains("auto_encrypt") && ended.said.contains(" early ");
        if ended.code == 0 && has_both { Ok(ended.said) } else { Err(ended) }
    })
    .await;
    let rows: Vec<_> =
        said.lines().filter(|line| line.contains("://") && !line.starts_with(' ')).collect();
    assert!(rows[0].contains(" early ") && rows[0].contains("CN="), "{said}");
    assert!(rows.iter().any(|row| row.starts_with("https://127.0.0.1:8502")), "{said}");

    let said = run(check.args(["--skip", "early"])).await.said;
    assert!(said.contains("early (skipped)") && !said.contains("127.0.0.3"), "{said}");
    let said = run(&mut with_files(&["check", "https://127.0.0.2:8501"], &person)).await.said;
    assert!(said.contains("Keep it out of this file"), "{said}");
}

//! Our reader accepts and refuses the same agent configs as `nomad config validate`.

use freshtls::config::{Product, Settings};

use crate::support::Release;

/// Nomad validates the whole, so a file of its own gives what every agent needs.
const BASE: &str = "data_dir = \"/nonexistent\"\nserver { enabled = true }\n";

const VALID: &[&str] = &[
    "# a\n// b\n/* c\n*/ tls {\n  rpc = false\n}\n",
    "tls {\r\n  rpc = false\r\n}\r\n",
    "tls { rpc = false http = false }",
    "tls { rpc = false, http = false, }",
    "\"tls\" { rpc = \"false\" http = 0 }",
    "tls = { rpc = false }",
    "TLS { RPC = false }",
    "client { options { docker.volumes.enabled = true } }",
    "client { options = { \"docker.volumes.enabled\" = \"true\" } }",
    "client { servers = [\"127.0.0.1:1\",] }",
    "client { meta { a = \"${lookup(\"b\")}\" } }",
    "client { meta { a = <<-EOT\n  }\n  EOT\n} }",
    "plugin \"docker\" { config { volumes { enabled = true } } }",
    "consul { unknown = 1 }",
    "consul { ssl = false }\nconsul { name = \"other\" }",
    "{\"tls\": {\"rpc\": false}}",
    "{\"tls\": [{\"rpc\": false}], \"consul\": [{\"name\": \"default\"}, {\"name\": \"b\"}]}",
];

const INVALID: &[&str] = &[
    "tls {",
    "tls { rpc = yes }",
    "tls { rpc = \"maybe\" }",
    "tls { certfile = \"a\" }",
    "tls { rpc = false }\ntls { http = false }",
    "tls { ca_file = 'a' }",
    "tls { ca_file = \"a }",
    "tls { ca_file = \"C:\\certs\" }",
    "tls { ca_file = [\"a\"] }",
    "client { servers = [\"a\" \"b\"] }",
    "client { meta { a = <<EOT\n} }",
    "/* open",
    "{\"tls\": {\"rpc\": nope}}",
];

async fn assert_verdicts(configs: &[&str], by_nomad: bool, by_us: bool) {
    let dir = tempfile::tempdir().unwrap();
    let (base, file) = (dir.path().join("base.hcl"), dir.path().join("case.hcl"));
    std::fs::write(&base, BASE).unwrap();
    let mut wrong = Vec::new();
    for config in configs {
        std::fs::write(&file, config).unwrap();
        let mut nomad = tokio::process::Command::new(Release::Current.find("nomad"));
        nomad.env_clear();
        nomad.args(["config", "validate"]).args([&base, &file]).env("CHECKPOINT_DISABLE", "1");
        let theirs = nomad.kill_on_drop(true).output().await.unwrap();
        let ours = Settings::from_vars([("", ""); 0]).nomad_config(&file);
        let ours = ours.and_then(|settings| settings.resolve(Product::Nomad)).map(drop);
        if (theirs.status.success(), ours.is_ok()) != (by_nomad, by_us) {
            wrong.push(format!("{config}\n  nomad: {theirs:?}\n  ours: {ours:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn what_nomad_accepts_is_accepted() {
    assert_verdicts(VALID, true, true).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn what_nomad_refuses_is_refused() {
    assert_verdicts(INVALID, false, false).await;
}

/// The part that is missing may have named a CA or switched TLS on.
#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn json_that_is_cut_short_is_refused_though_nomad_accepts_it() {
    assert_verdicts(&["{\"tls\": {\"rpc\": false}"], true, false).await;
}

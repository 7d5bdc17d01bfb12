//! The routes and the advice that come from a Nomad agent's config.

use std::fs;

use tokio::process::Command;

use super::rig::Rig;
use crate::support::{Ended, finish, freshtls};

fn files(rig: &Rig) -> String {
    let (cert, key, ca) = (rig.dir.cert(), rig.dir.key(), rig.dir.ca());
    format!("cert_file = {cert:?}\nkey_file = {key:?}\nca_file = {ca:?}")
}

fn consul(rig: &Rig, more: &str) -> String {
    format!("consul {{\naddress = \"127.0.0.1:8501\"\nssl = true\n{}\n{more}\n}}\n", files(rig))
}

const VAULT: &str = "vault {\nenabled = true\naddress = \"https://127.0.0.1:8200\"\n}\n";

fn cure(rig: &Rig, hcl: &str) -> Command {
    let (nomad, run) = (rig.path("nomad.hcl"), rig.path("run"));
    fs::write(&nomad, hcl).unwrap();
    freshtls(&["proxy", "--nomad-config", &nomad, "--socket-dir", &run, "--print-config"])
}

#[track_caller]
fn says(ended: &Ended, phrases: &[&str]) {
    for phrase in phrases {
        assert!(
            ended.stdout.contains(phrase) || ended.stderr.contains(phrase),
            "{phrase}: {ended:#?}"
        );
    }
}

#[tokio::test]
async fn saving_the_routes_is_safe_to_repeat_before_and_after_nomad_is_changed() {
    let rig = Rig::new();
    let routes = rig.path("routes.toml");
    let save = async |hcl: &str| finish(cure(&rig, hcl).args(["--output", &routes])).await;
    let cured = format!("consul {{\naddress = \"unix://{}/consul.sock\"\n}}\n", rig.path("run"));
    let lost = save(&cured).await;
    assert!(lost.code != 0 && !fs::exists(&routes).unwrap());
    says(&lost, &["no longer names the server"]);

    says(&save(&consul(&rig, "")).await, &["is written"]);
    let edited = fs::read_to_string(&routes).unwrap() + "socket_mode = \"0660\" # ours\n";
    fs::write(&routes, &edited).unwrap();
    for hcl in [consul(&rig, ""), cured.clone(), "consul {".into()] {
        assert_eq!(save(&hcl).await.code == 0, hcl != "consul {");
        assert_eq!(fs::read_to_string(&routes).unwrap(), edited);
    }
    says(&save(&(cured + VAULT)).await, &["is written", "vault.sock"]);
    let grown = fs::read_to_string(&routes).unwrap();
    assert!(grown.starts_with(&edited) && grown.matches("[[route]]").count() == 2, "{grown}");
}

#[tokio::test]
async fn the_routes_take_nomads_environment_and_not_the_operators() {
    let rig = Rig::new();
    let admin = [("VAULT_CLIENT_CERT", "/admin.pem"), ("VAULT_CLIENT_KEY", "/admin.key")];
    let ended = finish(cure(&rig, VAULT).envs(admin)).await;
    assert!(ended.code == 0 && !ended.stdout.contains("/admin."), "{ended:?}");
    says(&ended, &["VAULT_CLIENT_CERT", "--nomad-env"]);

    let lines = "# Nomad\r\nVAULT_CLIENT_CERT=\"/nomad.pem\"\r\nexport VAULT_CLIENT_KEY=/nomad.key\r\n\
        VAULT_TOKEN=hunter2\r\nCONSUL_HTTP_ADDR=https://127.0.0.1:8501";
    let environ = lines.replace("\r\n", "\0").replace("export ", "").replace('"', "");
    for text in [format!("\u{feff}{lines}"), environ] {
        fs::write(rig.path("nomad.env"), text).unwrap();
        let ended =
            finish(cure(&rig, VAULT).envs(admin).args(["--nomad-env", &rig.path("nomad.env")]))
                .await;
        says(
            &ended,
            &["key = \"/nomad.key\"", "`cert` is from the variable VAULT_CLIENT_CERT", "nomad.hcl"],
        );
        says(&ended, &["name = \"consul\"", "Remove CONSUL_HTTP_ADDR"]);
        assert!(!format!("{ended:?}").contains("hunter2"));
    }
}

#[tokio::test]
async fn the_advice_covers_connect_and_what_stays_uncured() {
    let rig = Rig::new();
    let plain = finish(&mut cure(&rig, &consul(&rig, ""))).await;
    says(&plain, &["grpc_address = \"127.0.0.1:8502\"", "grpc_ca_file", "timeout = \"5s\""]);
    says(&plain, &["No Nomad is seen to run"]);
    assert_eq!(plain.stderr, "");

    let own = "grpc_address = \"127.0.0.1:8503\"\ntimeout = \"9s\"";
    let hcl = consul(&rig, own) + &consul(&rig, "name = \"east\"");
    let ended = finish(&mut cure(&rig, &hcl)).await;
    says(&ended, &["timeout = \"9s\"", "east", "stays uncured"]);
    assert!(!ended.stdout.contains("grpc_address"), "{ended:?}");
}

#[tokio::test]
async fn agent_configs_are_read_as_nomad_reads_them() {
    let rig = Rig::new();
    let clients = "client {\nenabled = true\n}\nclient {\nservers = [\"127.0.0.1\"]\n}\n";
    let hcl = consul(&rig, "") + clients + &VAULT.replace("enabled = true", "");
    let ended = finish(&mut cure(&rig, &hcl)).await;
    assert!(ended.code == 0 && ended.stdout.matches("[[route]]").count() == 1, "{ended:?}");
    says(&ended, &["name = \"consul\""]);
}

#[tokio::test]
async fn a_block_that_cannot_be_cured_says_why_and_costs_the_other_no_route() {
    let rig = Rig::new();
    let skipping = VAULT.replace('}', "tls_skip_verify = true\n}");
    let relative = VAULT.replace('}', "ca_file = \"certs/ca.pem\"\n}");
    let template = consul(&rig, "").replace("127.0.0.1", "{{ GetPrivateIP }}");
    for (hcl, uncured, why) in [
        (consul(&rig, "share_ssl = false") + VAULT, "consul", "Connect-native"),
        (template + VAULT, "consul", "write the address itself"),
        (consul(&rig, "") + &skipping, "vault", "skip verification"),
        (consul(&rig, "") + &relative, "vault", "Nomad's working directory"),
    ] {
        let ended = finish(&mut cure(&rig, &hcl)).await;
        says(&ended, &[&format!("{uncured} gets no route"), why]);
        assert_eq!(ended.stdout.matches("[[route]]").count(), 1, "{ended:?}");
        assert!(!ended.stdout.contains(&format!("name = \"{uncured}\"")), "{ended:?}");
    }
    assert_ne!(finish(&mut cure(&rig, &relative)).await.code, 0);

    let ended =
        finish(cure(&rig, &(consul(&rig, "") + &skipping)).args(["--ca", "/vault-ca.pem"])).await;
    says(&ended, &["ca = \"/vault-ca.pem\"", &format!("ca = {:?}", rig.dir.ca())]);
}

#[tokio::test]
async fn only_a_transit_keyring_is_advised_and_it_keeps_what_it_had_from_the_vault_block() {
    let rig = Rig::new();
    let vault = VAULT.replace('}', &format!("{}\n}}", files(&rig)));
    for (keyring, advice) in [
        ("\"awskms\" {\n}", None),
        ("\"transit\" {\naddress = \"https://127.0.0.1:8200\"\n}", Some("Remove address")),
        ("\"transit\" {\naddress = \"https://127.0.0.2:8200\"\n}", Some("tls_client_key = ")),
    ] {
        let ended = finish(&mut cure(&rig, &format!("{vault}keyring {keyring}"))).await;
        says(&ended, advice.as_slice());
        assert_eq!(format!("{ended:?}").contains("keyring"), advice.is_some(), "{ended:?}");
    }
}

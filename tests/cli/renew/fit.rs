//! File names, variables, defaults for all tables, and a command that prints the token.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::rig::{Rig, table};
use crate::support::{Ended, finish};

async fn run(rig: &Rig, config: &str) -> Ended {
    rig.write("renew.toml", config);
    finish(rig.bare(&["--config", "renew.toml", "--once"]).env("ZONE", "west")).await
}

fn assert_fails(ended: &Ended, code: i32, phrase: &str) {
    ended.assert_code(code);
    assert!(ended.stderr.contains(phrase), "no {phrase:?} in {}", ended.stderr);
}

#[tokio::test]
async fn two_certificates_share_a_directory_a_ca_file_and_the_keys_above_the_tables() {
    let rig = Rig::new().await;
    let agent = table("agent", "cert_name = \"agent.pem\"\nkey_name = \"agent-key.pem\"");
    let cli = table("cli", "cert_name = \"cli.pem\"\nkey_name = \"cli-key.pem\"");
    let config = format!("out = \"out\"\nca_name = \"nomad-ca.pem\"\n{agent}{cli}");
    for _ in 0..3 {
        run(&rig, &config).await.assert_code(0);
    }
    let names =
        [".freshtls", "agent-key.pem", "agent.pem", "cli-key.pem", "cli.pem", "nomad-ca.pem"];
    assert_eq!(rig.names_in("out"), names);
    assert_eq!(rig.read("out/nomad-ca.pem"), rig.vault.root_pem());
    assert_eq!(rig.vault.signed().len(), 2);
}

#[tokio::test]
async fn a_bundle_that_is_added_later_is_as_private_as_the_key_and_needs_no_issuance() {
    let rig = Rig::new().await;
    run(&rig, &table("web", "out = \"out\"")).await.assert_code(0);
    run(&rig, &table("web", "out = \"out\"\nbundle_name = \"both.pem\"")).await.assert_code(0);
    let bundle = rig.read("out/both.pem");
    assert!(
        bundle.contains(&rig.read("out/cert.pem")) && bundle.contains(&rig.read("out/key.pem"))
    );
    assert_eq!(fs::metadata(rig.path("out/both.pem")).unwrap().mode() & 0o777, 0o600);
    assert_eq!(rig.vault.signed().len(), 1);
}

#[tokio::test]
async fn names_that_cannot_be_files_or_that_collide_are_refused() {
    let rig = Rig::new().await;
    for (keys, phrase) in [
        ("cert_name = \"a/b.pem\"", "with no directory"),
        ("key_name = \"..\"", "not the name of a file"),
        ("key_name = \"cert.pem\"", "bundle_name"),
        ("pkcs12_name = \"a.p12\"", "a name and a password"),
    ] {
        assert_fails(&run(&rig, &table("web", &format!("out = \"out\"\n{keys}"))).await, 2, phrase);
    }
    assert!(!rig.path("out").exists());
}

#[tokio::test]
async fn variables_are_filled_in_and_what_cannot_be_a_name_is_refused() {
    let rig = Rig::new().await;
    let config = |name: &str| {
        format!(
            "[[certificate]]\nvault_pki = \"pki/web\"\nout = \"out\"\ncommon_name = \"web\"\nalt_name = [{name:?}]\n"
        )
    };
    for (name, phrase) in [
        ("%H", "%H"),
        ("10.0.0.5/24", "10.0.0.5/24"),
        ("$HOSTNAME", "$HOSTNAME"),
        ("${UNSET}.test", "\"UNSET\" is not set"),
        ("${IP:nowhere0}", "has no address"),
        ("${ZONE", "not closed"),
    ] {
        assert_fails(&run(&rig, &config(name)).await, 2, phrase);
    }
    assert!(rig.vault.signed().is_empty());
    run(&rig, &config("${ZONE}.test,${IP:lo}")).await.assert_code(0);
    let report = finish(&mut crate::support::freshtls(&[
        "check",
        "--json",
        rig.path("out/cert.pem").to_str().unwrap(),
    ]))
    .await;
    assert!(
        report.stdout.contains("west.test") && report.stdout.contains("127.0.0.1"),
        "{}",
        report.stdout
    );
}

#[tokio::test]
async fn a_token_command_that_misbehaves_is_named_and_its_output_is_not_shown() {
    let rig = Rig::new().await;
    for (command, phrase) in [
        ("/bin/sh -c 'echo TOP SECRET; echo WORDS'", "has not printed one token"),
        ("/bin/sh -c 'echo SECRET; echo denied >&2; exit 3'", "denied"),
        ("/usr/bin/yes SECRET", "over 16 KiB"),
        ("/no/such/program", "cannot be started"),
    ] {
        let ended =
            run(&rig, &table("web", &format!("out = \"out\"\nvault_token_command = {command:?}")))
                .await;
        assert_fails(&ended, 1, phrase);
        assert!(!ended.stderr.contains("SECRET"), "{}", ended.stderr);
    }
}

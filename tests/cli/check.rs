use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use freshtls::Timestamp;
use freshtls::testing::{Answer, Authority, CertDir, Issued, Leaf, Speaks, StandIn, Writer};
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use crate::support::{finish, freshtls, with_files};

fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn files(issued: &Issued, ca: &Authority) -> CertDir {
    let dir = CertDir::new(Writer::Rename, issued, &ca.root_pem());
    chmod(dir.key(), 0o600);
    dir
}

fn at(offset: i64) -> Timestamp {
    Timestamp::from_unix(Timestamp::now().unix() + offset)
}

/// Asserts the exit code, and that a finding of this fault says all of `words`.
async fn finds(dir: &CertDir, extra: &[&str], code: i32, fault: &str, words: &[&str]) {
    let ended = finish(with_files(&["check", "--json"], dir).args(extra)).await;
    let report: Value = serde_json::from_str(&ended.stdout).unwrap_or_else(|_| panic!("{ended:?}"));
    let findings = report["identities"][0]["findings"].as_array().unwrap();
    let finding = findings
        .iter()
        .find(|finding| finding["fault"] == fault)
        .unwrap_or_else(|| panic!("no {fault} in {findings:#?}"));
    assert!(
        words.iter().all(|word| finding.to_string().contains(word)),
        "{words:?} in {finding:#}"
    );
    assert_eq!(ended.code, code, "{findings:#?}");
}

#[tokio::test]
async fn good_files_are_described_and_pass_with_both_kinds_of_server() {
    let ca = Authority::new("Root").intermediate("Issuer");
    let issued = ca.issue(Leaf::client());
    for (speaks, scheme) in [(Speaks::Http2, "https"), (Speaks::NomadRpc, "nomad")] {
        let server = StandIn::builder(speaks, &ca).start().await;
        let ended = finish(&mut with_files(
            &["check", "--connect", &format!("{scheme}://{}", server.address())],
            &files(&issued, &ca),
        ))
        .await;
        assert_eq!(ended.code, 0, "{ended:#?}");
        for words in [
            "OK: ",
            "CN=client.global.nomad",
            "CN=Issuer",
            "ECDSA P-256",
            "(in ",
            "server.dc1.consul",
            "answered a request",
        ] {
            assert!(ended.stdout.contains(words), "{words} in {}", ended.stdout);
        }
        assert_eq!(server.last_serial().as_deref(), Some(issued.serial()));
    }
}

#[tokio::test]
async fn each_fault_of_a_certificate_has_its_cause_and_severity() {
    let ca = Authority::new("Root").intermediate("Issuer");
    let with = |leaf| files(&ca.issue(leaf), &ca);
    let (begin, end) = (at(-200), at(-100));
    finds(
        &with(Leaf::client().valid(begin, end)),
        &[],
        2,
        "expired",
        &[&begin.to_string(), &end.to_string(), "now"],
    )
    .await;
    finds(&with(Leaf::client().valid(at(500), at(900))), &[], 2, "not_yet_valid", &["clock"]).await;
    finds(&with(Leaf::client().valid(at(-9700), at(300))), &[], 1, "expires_soon", &["cert.pem"])
        .await;
    finds(&with(Leaf::client()), &["--warn-expiry", "2h"], 1, "expires_soon", &[]).await;
    assert_eq!(
        finish(&mut with_files(&["check"], &with(Leaf::client().valid(at(-9400), at(600)))))
            .await
            .code,
        0
    );
    finds(&with(Leaf::client().server_only()), &[], 2, "wrong_usage", &["clientAuth"]).await;
    finds(
        &with(Leaf::new("cli.global.nomad")),
        &[],
        1,
        "nomad_name",
        &["client.global.nomad", "HTTP API"],
    )
    .await;
    finds(&with(Leaf::client()), &["--region", "eu"], 2, "nomad_name", &["client.eu.nomad"]).await;
    let short_lived = Authority::expiring("Short", at(7200));
    let outlives = short_lived.issue(Leaf::client().valid(at(-30), at(9000)));
    finds(&files(&outlives, &short_lived), &[], 1, "ca_expires_first", &["CN=Short", "ca.pem"])
        .await;
}

#[tokio::test]
async fn each_fault_of_a_file_names_the_file() {
    let ca = Authority::new("Root").intermediate("Issuer");
    let issued = ca.issue(Leaf::client());
    let dir = files(&issued, &ca);
    CertDir::replace(dir.cert(), issued.leaf_pem());
    finds(&dir, &[], 1, "missing_intermediate", &["CN=Issuer", "cert.pem"]).await;
    CertDir::replace(dir.cert(), ca.issue(Leaf::client()).chain_pem());
    finds(&dir, &[], 2, "key_mismatch", &["cert.pem", "key.pem"]).await;
    dir.rotate(&issued);
    chmod(dir.key(), 0o644);
    finds(&dir, &[], 1, "key_exposed", &["0644", "chmod"]).await;
    fs::remove_file(dir.ca()).unwrap();
    finds(&dir, &[], 2, "missing", &["ca.pem", "does not exist"]).await;
    std::os::unix::fs::symlink("gone.pem", dir.ca()).unwrap();
    finds(&dir, &[], 2, "missing", &["link to gone.pem"]).await;
}

#[tokio::test]
async fn what_only_go_accepts_is_a_warning() {
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::new(["web".into()]).unwrap();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let pem = params.self_signed(&key).unwrap().pem();
    let ca = Authority::new("unused");
    let dir = files(&ca.issue(Leaf::client()), &ca);
    for (path, text) in [(dir.cert(), &pem), (dir.ca(), &pem), (dir.key(), &key.serialize_pem())] {
        fs::write(path, text).unwrap();
    }
    finds(&dir, &[], 1, "nonconforming", &["CA:TRUE"]).await;
}

#[tokio::test]
async fn permission_denied_names_our_ids_and_what_is_in_the_way() {
    let ca = Authority::new("ca");
    let dir = files(&ca.issue(Leaf::client()), &ca);
    let (live, program) = (dir.path().join("live"), dir.path().join("freshtls"));
    let owner = dir.path().metadata().unwrap().uid();
    // Root may read anything, so it runs the check as nobody, from a place that nobody can reach.
    let uid = if owner == 0 { 65534 } else { owner };
    assert!(
        tokio::process::Command::new("cp")
            .arg(env!("CARGO_BIN_EXE_freshtls"))
            .arg(&program)
            .status()
            .await
            .unwrap()
            .success()
    );
    chmod(dir.path(), 0o755);
    for (obstacle, kind) in [(dir.key(), "file"), (live.clone(), "directory")] {
        chmod(&obstacle, 0o200);
        let mut command = tokio::process::Command::new(&program);
        command.args(with_files(&["check"], &dir).as_std().get_args()).env_clear();
        if owner == 0 {
            command.uid(uid).gid(uid);
        }
        let ended = finish(&mut command).await;
        chmod(&obstacle, 0o700);
        let blame = format!(
            "the {kind} {} has owner {owner}, group",
            obstacle.canonicalize().unwrap().display()
        );
        let says = |words: &str| ended.stdout.contains(words);
        assert!(
            ended.code == 2
                && says(&format!("uid {uid} with gids ["))
                && says(&blame)
                && says("mode 0200"),
            "{ended:#?}"
        );
    }
}

#[tokio::test]
async fn each_fault_of_a_connection_has_its_cause() {
    let (ca, other) = (Authority::new("Ours"), Authority::new("Theirs"));
    let issued = ca.issue(Leaf::client());
    let dir = files(&issued, &ca);
    let skewed = async |_| Answer::json(1).header("date", "Sun, 06 Nov 1994 08:49:37 GMT");
    let server = StandIn::builder(Speaks::Http1, &ca).handler(skewed).start().await;
    let connect = ["--connect", &server.url()];
    finds(&dir, &connect, 1, "clock_skew", &["1994-11-06"]).await;
    server.reconfigure(&ca.issue(Leaf::server()), &other.root_pem());
    finds(&dir, &connect, 2, "refused", &[issued.serial(), "does not trust its issuer"]).await;
    server.reconfigure(&other.issue(Leaf::server()), &ca.root_pem());
    finds(&dir, &connect, 2, "unknown_issuer", &["CN=Theirs", "ca.pem"]).await;
    server.reconfigure(&ca.issue(Leaf::new("localhost")), &ca.root_pem());
    finds(
        &dir,
        &connect,
        2,
        "name_mismatch",
        &["not for 127.0.0.1", "as localhost (`server_name`)"],
    )
    .await;

    let plain = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", plain.local_addr().unwrap());
    let answer = async {
        let (mut stream, _) = plain.accept().await.unwrap();
        stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.map(|()| stream)
    };
    let connect = ["--connect", &url];
    tokio::join!(answer, finds(&dir, &connect, 2, "plaintext", &["TLS port"])).0.unwrap();
}

#[tokio::test]
async fn an_agents_config_covers_all_three_identities() {
    let ca = Authority::new("ca");
    let dirs = [Leaf::client(), Leaf::new("consul").valid(at(-9), at(-5)), Leaf::new("vault")]
        .map(|leaf| files(&ca.issue(leaf), &ca));
    let block = |dir: &CertDir| {
        format!(
            "ca_file = {:?}\ncert_file = {:?}\nkey_file = {:?}",
            dir.ca(),
            dir.cert(),
            dir.key()
        )
    };
    let config = dirs[0].path().join("agent.hcl");
    let [tls, consul, vault] = dirs.each_ref().map(block);
    fs::write(
        &config,
        format!("tls {{\n{tls}\n}}\nconsul {{\nssl = true\n{consul}\n}}\nvault {{\nenabled = true\n{vault}\n}}"),
    )
    .unwrap();
    let ended = finish(freshtls(&["check", "--json", "--nomad-config"]).arg(config)).await;
    let report: Value = serde_json::from_str(&ended.stdout).unwrap();
    let outline = |each: &Value| {
        format!(
            "{} {} {}",
            each["name"], each["certificates"][0]["subject"], each["findings"][0]["fault"]
        )
    };
    let outlines: Vec<_> = report["identities"].as_array().unwrap().iter().map(outline).collect();
    assert_eq!(
        outlines,
        [
            r#""nomad" "CN=client.global.nomad" null"#,
            r#""consul" "CN=consul" "expired""#,
            r#""vault" "CN=vault" null"#
        ]
    );
    assert_eq!(ended.code, 2);
}

#[tokio::test]
async fn usage_is_unknown_and_not_critical() {
    for arguments in [
        &["check", "--bogus"][..],
        &["check", "--ca", "x", "--connect", "ftp://x"],
        &["check", "--warn-expiry", "x%"],
    ] {
        assert_eq!(finish(&mut freshtls(arguments)).await.code, 3, "{arguments:?}");
    }
    assert_eq!(finish(&mut freshtls(&["check", "--help"])).await.code, 0);
}

#[tokio::test]
async fn a_directory_or_all_its_files_are_checked_as_a_whole() {
    let ca = Authority::new("ca");
    let dir = files(&ca.issue(Leaf::client()), &ca);
    let all = [dir.ca(), dir.cert(), dir.key()];
    let directory = [dir.cert().parent().unwrap().to_owned()];
    for (code, words) in [(0, "it is the key of"), (2, "belongs to none")] {
        for operands in [&all[..], &directory] {
            let ended = finish(freshtls(&["check"]).args(operands)).await;
            assert!(ended.code == code && ended.stdout.contains(words), "{ended:?}");
        }
        CertDir::replace(dir.key(), ca.issue(Leaf::client()).key_pem());
    }
    let empty = tempfile::tempdir().unwrap();
    let ended = finish(freshtls(&["check"]).arg(empty.path())).await;
    assert!(ended.code == 3 && ended.stderr.contains("name the files"), "{ended:?}");
}

#[tokio::test]
async fn a_server_may_be_named_with_no_flag() {
    let ca = Authority::new("ca");
    let dir = files(&ca.issue(Leaf::client()), &ca);
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    for operand in [server.url(), server.url().replace("https://", "")] {
        let ended = finish(&mut with_files(&["check", &operand], &dir)).await;
        assert!(ended.code == 0 && ended.stdout.contains("LETS_US_IN"), "{ended:?}");
        // The system's bundle does not have that CA, and must not get it.
        let ended = finish(&mut freshtls(&["check", &operand])).await;
        assert!(ended.code == 2 && !ended.stdout.contains("add that"), "{ended:?}");
    }
}

#[tokio::test]
async fn an_expired_ca_is_the_one_cause_that_is_shown() {
    let (root, lapsed) = (Authority::new("root"), Authority::expiring("lapsed", at(-60)));
    let intermediate = root.expiring_intermediate("middle", at(-60));
    for (issuer, trusted, kind) in
        [(&lapsed, &lapsed, "root"), (&intermediate, &root, "intermediate")]
    {
        let dir = files(&issuer.issue(Leaf::client().valid(at(-120), at(-60))), trusted);
        let server = StandIn::builder(Speaks::Http1, issuer).start().await;
        let ended = finish(&mut with_files(&["check", &server.url()], &dir)).await;
        assert!(ended.stdout.starts_with(&format!("CRITICAL: the {kind} CA")), "{ended:?}");
        assert_eq!(ended.stdout.matches("CRITICAL [").count(), 1, "{}", ended.stdout);
        assert!(ended.code == 2 && ended.stdout.contains("rotate the CA"), "{ended:?}");
    }
}

#[tokio::test]
async fn a_config_whose_nomad_is_not_running_says_so_and_names_the_files_that_nomad_ignores() {
    let ca = Authority::new("ca");
    let dir = files(&ca.issue(Leaf::client()), &ca);
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let port = closed.local_addr().unwrap().port();
    let (cert, key, ca) = (dir.cert(), dir.key(), dir.ca());
    let config = dir.path().join("nomad.hcl");
    for (ssl, code, words) in [("ssl = true", 0, "no fault found"), ("", 1, "is ignored by Nomad")]
    {
        let block = format!("{ssl}\ncert_file = {cert:?}\nkey_file = {key:?}\nca_file = {ca:?}");
        fs::write(&config, format!("ports {{ http = {port} }}\nconsul {{\n{block}\n}}")).unwrap();
        let ended = finish(freshtls(&["check"]).arg(&config)).await;
        let first = ended.stdout.lines().next().unwrap();
        assert!(first.contains(words) && first.ends_with("Nomad is not running here"), "{first}");
        ended.assert_code(code);
    }
}

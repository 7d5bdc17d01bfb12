//! A file that cannot be used is refused with its name, the cause and the fix, and whatever is
//! left out of a usable one is reported.

use std::path::Path;

use freshtls::testing::{Authority, Leaf};
use freshtls::{Fault, Files, Timestamp};
use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::fixtures::{Scratch, fixture, handshake, load, server, text, trusted};

async fn assert_refused(files: Files, file: &Path, fault: Fault, cause: &str, fix: &str) {
    let Err(error) = load(files).await else { panic!("{file:?} loaded, despite \"{cause}\"") };
    let (finding, message) = (error.finding(), error.to_string());
    assert_eq!((finding.fault(), finding.path()), (fault, Some(file)), "{message}");
    assert!(finding.cause().contains(cause) && finding.fix().contains(fix), "{message}");
    assert!(message.contains(file.to_str().unwrap()) && message.contains(fix), "{message}");
    assert!(!message.contains(text("p256.key").lines().nth(2).unwrap()), "{message}");
}

fn pair(cert: &str, key: &str) -> Files {
    Files::new(fixture(cert), fixture(key), fixture("ca.crt"))
}

/// `path` as the certificate, as the key and as the CA.
fn in_each_part(path: &Path) -> [Files; 3] {
    let [cert, key, ca] = ["p256.crt", "p256.key", "ca.crt"].map(fixture);
    [Files::new(path, &key, &ca), Files::new(&cert, path, &ca), Files::new(&cert, &key, path)]
}

#[tokio::test]
async fn other_formats_are_named_with_their_conversion() {
    for (name, fault, cause, fix) in [
        ("p256.csr", Fault::WrongContent, "signing request", "have your CA sign"),
        ("p256.pub", Fault::WrongContent, "PUBLIC KEY", "name the file that holds"),
    ] {
        for files in in_each_part(&fixture(name)) {
            assert_refused(files, &fixture(name), fault, cause, fix).await;
        }
    }
}

#[tokio::test]
async fn an_archive_that_cannot_be_opened_is_named_with_the_true_cause() {
    let (dir, archive) = (Scratch::new(), fixture("p256.p12"));
    let files = || Files::new(&archive, &archive, fixture("ca.crt"));
    assert_refused(files(), &archive, Fault::KeyPassword, "has a password", "file that holds it")
        .await;
    let wrong = files().key_password_file(dir.write("password", "wrong"));
    assert_refused(wrong, &archive, Fault::KeyPassword, "does not open", "first line").await;
    for (bytes, cause, fix) in [
        (&b"\xfe\xed\xfe\xed\0\0\0\x02"[..], "Java keystore", "keytool -importkeystore"),
        (b"\x30\x80\x02\x01\x03\x30\x80", "strict DER", "openssl pkcs12"),
        (b"\x30\x80\x06\x09", "strict DER", "openssl pkcs7"),
    ] {
        let path = dir.write("store", bytes);
        for files in in_each_part(&path) {
            assert_refused(files, &path, Fault::Unsupported, cause, fix).await;
        }
    }
}

#[tokio::test]
async fn a_wrong_certificate_is_explained() {
    for (cert, key, fault, cause, fix) in [
        ("p256.key", "p256.crt", Fault::WrongContent, "a private key, but no cert", "swapped"),
        ("ca.crt", "p256.key", Fault::KeyMismatch, "p256.key", "swapped"),
        ("p384.crt", "p256.key", Fault::KeyMismatch, "p256.key", "one issuance"),
        ("p256-v1.crt", "p256.key", Fault::Unsupported, "version 1", "-extfile"),
    ] {
        assert_refused(pair(cert, key), &fixture(cert), fault, cause, fix).await;
    }
    let leaf = fixture("p256.crt");
    assert_refused(
        Files::new(&leaf, fixture("p256.key"), &leaf),
        &leaf,
        Fault::WrongContent,
        "no CA",
        "swapped",
    )
    .await;
}

#[tokio::test]
async fn a_wrong_key_is_explained() {
    for (cert, key, fault, cause, fix) in [
        ("p256.crt", "p256.crt", Fault::WrongContent, "no private key", "name the key's file"),
        ("rsa1024.crt", "rsa1024.key", Fault::WeakKey, "1024", "RSA 2048"),
        ("p224.crt", "p224.key", Fault::WeakKey, "224", "P-256"),
        ("p256.crt", "p256-legacy.key", Fault::Unsupported, "legacy", "openssl pkcs8 -topk8"),
        ("p256.crt", "p256-pbes1.key", Fault::Unsupported, "PBES2", "openssl pkcs8 -topk8"),
        ("p256.crt", "p256-aes256.key", Fault::KeyPassword, "encrypted", "holds its password"),
    ] {
        assert_refused(pair(cert, key), &fixture(key), fault, cause, fix).await;
    }
    let (dir, key) = (Scratch::new(), "p256-aes256.key");
    let files = pair("p256.crt", key).key_password_file(dir.write("guess", "wrong"));
    assert_refused(files, &fixture(key), Fault::KeyPassword, "guess does not", "first line").await;
}

#[tokio::test]
async fn damage_is_refused_even_beside_a_good_block() {
    let (dir, good) = (Scratch::new(), text("ca.crt"));
    let line = format!("line {}", good.lines().count() + 1);
    let after = |bad: &str| format!("{good}{bad}");
    for (content, fault, cause, fix) in [
        (" \n".into(), Fault::Empty, "empty", "writes it"),
        ("<no value>\n".into(), Fault::Malformed, "neither PEM nor DER", "template"),
        (after(&good[..100]), Fault::Truncated, &line, "disk"),
        (after("-----BEG"), Fault::Truncated, &line, "disk"),
        (after(&good.replace("\nMII", "\nM*I")), Fault::Malformed, &line, "copy the block"),
        (after(&good.replace("-----", "—–")), Fault::Malformed, "plain hyphens", "copy the block"),
        (after(&good[1..]), Fault::Malformed, &line, "copy the block"),
        (good[..100].to_owned() + &good, Fault::Malformed, "no END line", "copy the block"),
    ] {
        let file = dir.write("damaged", content);
        for files in in_each_part(&file) {
            assert_refused(files, &file, fault, cause, fix).await;
        }
    }
}

#[tokio::test]
async fn what_is_missing_huge_or_endless_is_refused_at_once() {
    let dir = Scratch::new();
    let (pipe, link) = (dir.path("pipe"), dir.path("link"));
    mknodat(CWD, &pipe, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
    std::os::unix::fs::symlink("gone", &link).unwrap();
    for (file, fault, cause, fix) in [
        (dir.write("huge", vec![b'\n'; (4 << 20) + 1]), Fault::Unreadable, "4 MiB", "appending"),
        ("/dev/zero".into(), Fault::Unreadable, "a device", "regular file"),
        (pipe, Fault::Unreadable, "a pipe", "regular file"),
        (dir.path("absent"), Fault::Missing, "does not exist", "check the path"),
        (link, Fault::Missing, "a link to gone", "repair the link"),
    ] {
        for files in in_each_part(&file) {
            assert_refused(files, &file, fault, cause, fix).await;
        }
    }
}

#[tokio::test]
async fn whatever_is_left_out_has_a_note() {
    let dir = Scratch::new();
    let commented: String = text("ca.crt").lines().map(|line| format!("# {line}\n")).collect();
    for (part, extra, why) in [
        ("cert", text("p256.csr"), "signing request at line"),
        ("cert", text("p384.crt"), "not on the path"),
        ("cert", text("p384.key"), "private key at line"),
        ("key", text("p384.key"), "only the one that matches"),
        ("key", text("p384.crt"), "certificate at line"),
        ("key", text("p256.pub"), "PUBLIC KEY"),
        ("ca", text("p256.key"), "only certificates"),
        ("ca", text("p256.crt"), "not a CA"),
        ("ca", commented, "commented out"),
    ] {
        let files = dir.files(["p256.crt", "p256.key", "ca.crt"].map(text));
        let file = dir.write(part, std::fs::read_to_string(dir.path(part)).unwrap() + &extra);
        let loaded = load(files).await.unwrap().current();
        let [note] = loaded.notes() else { panic!("{part}, {why}: {:?}", loaded.notes()) };
        assert_eq!((note.fault(), note.path()), (Fault::Skipped, Some(&*file)));
        assert!(note.cause().contains(why), "{note}");
    }
    dir.write("cas/ca.crt", text("ca.crt"));
    let stranger = dir.write("cas/README", "Our roots");
    let loaded = load(Files::trust_only(dir.path("cas"))).await.unwrap().current();
    assert_eq!(loaded.notes()[0].path(), Some(&*stranger));
}

#[tokio::test]
async fn a_trusted_certificate_is_never_trusted_for_more_than_it_allows() {
    let (ca, dir) = (Authority::new("root").intermediate("issuer"), Scratch::new());
    let (server, root) = (server(&ca).await, ca.root_pem());
    for settings in ["for-clients", "for-email", "not-servers", "not-any"] {
        // Neither a plain copy nor a trusted root above it lifts the restriction.
        for roots in [
            trusted(&root, settings),
            trusted(&root, settings) + &root,
            trusted(ca.pem(), settings) + &root,
        ] {
            let files = dir.files([text("p256.crt"), text("p256.key"), roots + &text("ca.crt")]);
            let keys = load(files).await.unwrap();
            assert!(keys.current().notes()[0].cause().contains("trust settings"), "{settings}");
            let error = handshake(&keys, &server).await.expect_err(settings);
            assert!(error.finding().is_some() && server.seen().is_empty(), "{error}");
        }
    }
}

#[tokio::test]
async fn an_expired_root_is_not_trusted() {
    let expired = Authority::expiring("old", Timestamp::from_unix(Timestamp::now().unix() - 60));
    let (server, dir) = (server(&expired).await, Scratch::new());
    let files =
        dir.files([text("p256.crt"), text("p256.key"), expired.root_pem() + &text("ca.crt")]);
    let error = handshake(&load(files).await.unwrap(), &server).await.unwrap_err();
    assert!(error.finding().is_some() && server.seen().is_empty(), "{error}");

    let issued = expired.issue(Leaf::client());
    let files = dir.files([issued.leaf_pem(), issued.key_pem(), expired.pem()]);
    assert_refused(files, &dir.path("ca"), Fault::Expired, "expired", "").await;
}

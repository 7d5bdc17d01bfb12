//! The limits on files that docs/files.md lists, each at its edge where that is cheap.

use std::fs::{self, File};

use freshtls::testing::Authority;
use freshtls::{Fault, Files, Token};
use pkcs8::EncryptedPrivateKeyInfoRef;
use pkcs8::der::Encode;
use pkcs8::pkcs5::EncryptionScheme;
use pkcs8::pkcs5::pbes2::Kdf;

use crate::fixtures::{Scratch, der, fixture, load, text};

async fn assert_refused(files: Files, fault: Fault, cause: &str) {
    let Err(error) = load(files).await else { panic!("it loaded, despite \"{cause}\"") };
    assert_eq!(error.finding().fault(), fault, "{error}");
    assert!(error.finding().cause().contains(cause), "{error}");
}

/// An encrypted key of the fixtures, with other parameters for its derivation.
fn derived_with(name: &str, change: impl FnOnce(&mut Kdf)) -> Vec<u8> {
    let bytes = der(&text(name).replace("ENCRYPTED PRIVATE KEY", "CERTIFICATE"));
    let mut key = EncryptedPrivateKeyInfoRef::try_from(bytes.as_slice()).unwrap();
    let EncryptionScheme::Pbes2(scheme) = &mut key.encryption_algorithm else {
        panic!("{name} is not PBES2");
    };
    change(&mut scheme.kdf);
    key.to_der().unwrap()
}

#[tokio::test]
async fn a_certificate_file_may_hold_32_certificates() {
    let dir = Scratch::new();
    let with = |count: usize| {
        let chain = text("p256.crt") + &text("ca.crt").repeat(count - 1);
        dir.files([chain, text("p256.key"), text("ca.crt")])
    };
    load(with(32)).await.unwrap();
    assert_refused(with(33), Fault::WrongContent, "33 certificates").await;
}

#[tokio::test]
async fn a_key_file_may_hold_4_keys() {
    let dir = Scratch::new();
    let with = |count: usize| {
        let keys = text("p384.key").repeat(count - 1) + &text("p256.key");
        dir.files([text("p256.crt"), keys, text("ca.crt")])
    };
    load(with(4)).await.unwrap();
    assert_refused(with(5), Fault::WrongContent, "5 private keys").await;
}

#[tokio::test]
async fn a_key_that_costs_too_much_to_derive_is_refused_before_its_password_is_needed() {
    let dir = Scratch::new();
    let pbkdf2 = |rounds| {
        derived_with("p256-aes256.key", |kdf| {
            let Kdf::Pbkdf2(kdf) = kdf else { panic!("it is not PBKDF2") };
            kdf.iteration_count = rounds;
        })
    };
    // The fixture's N × r is 2¹³.
    let scrypt = |p| {
        derived_with("p256-scrypt.key", |kdf| {
            let Kdf::Scrypt(kdf) = kdf else { panic!("it is not scrypt") };
            kdf.parallelization = p;
        })
    };
    for (key, fault, cause) in [
        (pbkdf2(5_000_000), Fault::KeyPassword, "the key is encrypted"),
        (pbkdf2(5_000_001), Fault::Unsupported, "costs more"),
        (scrypt(256), Fault::KeyPassword, "the key is encrypted"),
        (scrypt(257), Fault::Unsupported, "costs more"),
    ] {
        let files = Files::new(fixture("p256.crt"), dir.write("key", key), fixture("ca.crt"));
        assert_refused(files, fault, cause).await;
    }
}

#[tokio::test]
async fn an_archive_of_over_a_million_rounds_is_refused() {
    let archive = fixture("p256-costly.p12");
    let files = Files::new(&archive, &archive, fixture("ca.crt"));
    let files = files.key_password_file(fixture("password.txt"));
    assert_refused(files, Fault::Unsupported, "costs more").await;
}

#[tokio::test]
async fn a_ca_directory_may_have_4096_entries() {
    let dir = Scratch::new();
    let root = dir.write("cas/ca.crt", text("ca.crt"));
    let add = |number: usize| fs::hard_link(&root, dir.path(&format!("cas/.{number}"))).unwrap();
    (2..=4096).for_each(add);
    load(Files::trust_only(dir.path("cas"))).await.unwrap();
    add(4097);
    assert_refused(Files::trust_only(dir.path("cas")), Fault::Unreadable, "4096 entries").await;
}

#[tokio::test]
async fn a_ca_directory_over_16_mib_is_refused() {
    let dir = Scratch::new();
    dir.write("cas/ca.crt", text("ca.crt"));
    for name in ["cas/1.pem", "cas/2.pem", "cas/3.pem", "cas/4.pem"] {
        File::create(dir.path(name)).unwrap().set_len(4 << 20).unwrap();
    }
    assert_refused(Files::trust_only(dir.path("cas")), Fault::Unreadable, "16 MiB").await;
}

#[tokio::test]
async fn hidden_files_and_subdirectories_of_a_ca_directory_are_not_trusted() {
    let dir = Scratch::new();
    let stranger = Authority::new("stranger").root_pem();
    dir.write("cas/ca.crt", text("ca.crt"));
    dir.write("cas/.stranger.pem", &stranger);
    dir.write("cas/old/stranger.pem", &stranger);
    let keys = load(Files::trust_only(dir.path("cas"))).await.unwrap();
    assert_eq!(keys.current().roots().count(), 1);

    fs::create_dir(dir.path("cas/mounted.pem")).unwrap();
    assert_refused(Files::trust_only(dir.path("cas")), Fault::Unreadable, "a directory").await;
}

#[tokio::test]
async fn a_crl_file_over_64_mib_is_refused() {
    let dir = Scratch::new();
    File::create(dir.path("crl")).unwrap().set_len((64 << 20) + 1).unwrap();
    let files = Files::trust_only(fixture("ca.crt")).crl(dir.path("crl"));
    assert_refused(files, Fault::Unreadable, "64 MiB").await;
}

#[test]
fn a_token_may_have_16_kib() {
    Token::fixed("x".repeat(16 << 10)).unwrap();
    let error = Token::fixed("x".repeat((16 << 10) + 1)).unwrap_err();
    assert!(error.to_string().contains("16 KiB"), "{error}");
}

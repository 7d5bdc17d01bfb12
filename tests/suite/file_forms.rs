//! Any ordinary file gives the same handshake as a clean one.

use freshtls::Files;
use freshtls::testing::{Authority, Leaf, StandIn};

use crate::fixtures::{
    Scratch, base64, der, fixture, handshake, load, serial, server, text, trusted,
};

async fn assert_presents(form: &str, files: Files, server: &StandIn, serial: &str) {
    let keys = load(files).await.unwrap_or_else(|error| panic!("{form}: {error}"));
    let seen = handshake(&keys, server).await.unwrap_or_else(|error| panic!("{form}: {error}"));
    assert_eq!(seen, serial, "{form}");
    assert_eq!(keys.current().notes(), [], "{form}");
}

/// Each key belongs to the certificate that the start of its name gives.
async fn assert_keys_work(keys: &[&str], finish: impl Fn(Files) -> Files) {
    let (ca, dir) = (Authority::new("root"), Scratch::new());
    let (server, ca) = (server(&ca).await, dir.write("ca", ca.root_pem()));
    for key in keys {
        let cert = format!("{}.crt", key.split(['-', '.']).next().unwrap());
        let files = finish(Files::new(fixture(&cert), fixture(key), &ca));
        assert_presents(key, files, &server, &serial(&cert)).await;
    }
}

#[tokio::test]
async fn every_key_type_works_in_every_encoding() {
    let rsa =
        "rsa2048.key rsa3072.key rsa4096.key rsa2048-pkcs1.key rsa3072-pkcs1.key rsa4096-pkcs1.key";
    let ec = "p256.key p384.key p256-sec1.key p384-sec1.key";
    let odd = "ed25519.key p256-parameters.key p256-from-p12.pem";
    let der = "p256-pkcs8.der p256-sec1.der rsa2048-pkcs1.der ed25519-pkcs8.der";
    let keys: Vec<_> = [rsa, ec, odd, der].iter().flat_map(|names| names.split(' ')).collect();
    assert_keys_work(&keys, |files| files).await;
}

const BEYOND_RING: [&str; 3] = ["p521.key", "p521-sec1.key", "p256-no-public.key"];

#[cfg(feature = "aws-lc-rs")]
#[tokio::test]
async fn aws_lc_takes_keys_that_ring_does_not() {
    assert_keys_work(&BEYOND_RING, |files| files).await;
}

#[cfg(not(feature = "aws-lc-rs"))]
#[tokio::test]
async fn a_key_that_ring_does_not_take_names_the_other_provider() {
    for key in BEYOND_RING.into_iter().chain(["rsa8192.key"]) {
        let cert = format!("{}.crt", key.split(['-', '.']).next().unwrap());
        let files = Files::new(fixture(&cert), fixture(key), fixture("ca.crt"));
        let error = load(files).await.unwrap_err();
        assert!(error.finding().fix().contains("`aws-lc-rs`"), "{error}");
    }
}

#[cfg(feature = "aws-lc-rs")]
#[tokio::test]
async fn an_rsa_key_may_have_8192_bits() {
    let (ca, dir) = (Authority::new("root"), Scratch::new());
    let server = server(&ca).await;
    // This one has signed itself.
    server.reconfigure(&ca.issue(Leaf::server()), &text("rsa8192.crt"));
    let files = dir.files([text("rsa8192.crt"), text("rsa8192.key"), ca.root_pem()]);
    let keys = load(files).await.unwrap();
    assert_eq!(handshake(&keys, &server).await.unwrap(), serial("rsa8192.crt"));
}

#[tokio::test]
async fn encrypted_keys_work_in_every_scheme() {
    let keys = [
        "p256-aes128.key",
        "p256-aes256.key",
        "p256-sha1.key",
        "p256-des3.key",
        "p256-scrypt.key",
        "p256-encrypted.der",
    ];
    assert_keys_work(&keys, |files| files.key_password_file(fixture("password.txt"))).await;
}

#[tokio::test]
async fn the_password_is_the_first_line_of_its_file() {
    let dir = Scratch::new();
    for password in ["correct horse", "\u{feff}correct horse\r\n", "correct horse\nmore\n"] {
        let file = dir.write("password", password);
        assert_keys_work(&["p256-aes128.key"], |files| files.key_password_file(&file)).await;
    }
}

#[tokio::test]
async fn archives_load_as_certificate_key_and_ca() {
    let (ca, dir) = (Authority::new("root"), Scratch::new());
    let (server, ca) = (server(&ca).await, dir.write("ca", ca.root_pem()));
    let wrapped = dir.write("wrapped", base64(std::fs::read(fixture("p256.p12")).unwrap()));
    let forms = ["p256.p12", "p256-legacy.p12"].map(|name| (fixture(name), fixture(name)));
    let bundles = ["p256.p7b", "p256-p7b.der"].map(|name| (fixture(name), wrapped.clone()));
    for (cert, key) in forms.into_iter().chain(bundles) {
        let files = Files::new(&cert, key, &ca).key_password_file(fixture("password.txt"));
        assert_presents(&format!("{cert:?}"), files, &server, &serial("p256.crt")).await;
    }
    for name in ["ca.p12", "ca.p7b"] {
        let keys =
            load(Files::trust_only(fixture(name)).key_password_file(fixture("password.txt"))).await;
        assert_eq!(
            Vec::from_iter(keys.unwrap().current().roots().map(|root| root.serial())),
            [serial("ca.crt")]
        );
    }
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

type Layout = fn(&str) -> Vec<u8>;

const LAYOUTS: &[(&str, Layout)] = &[
    ("CRLF", |pem| pem.replace('\n', "\r\n").into()),
    ("CR", |pem| pem.replace('\n', "\r").into()),
    ("a BOM on each block", |pem| pem.replace("-----BEGIN", "\u{feff}-----BEGIN").into()),
    ("UTF-16LE", |pem| utf16(&format!("\u{feff}{pem}"), u16::to_le_bytes)),
    ("UTF-16BE", |pem| utf16(&format!("\u{feff}{pem}"), u16::to_be_bytes)),
    ("indented", |pem| format!("  {}", pem.replace('\n', "\n\t  ")).into()),
    ("no-break spaces", |pem| pem.replace('\n', "\n\u{a0}").into()),
    ("no-break spaces in the labels", |pem| pem.replace(' ', "\u{a0}").into()),
    ("trailing spaces", |pem| pem.replace('\n', "  \n").into()),
    ("blank lines", |pem| pem.replace('\n', "\n\n").into()),
    ("text around", |pem| {
        format!("{}done\n", pem.replace("-----BEGIN", "subject=CN = é\n-----BEGIN")).into()
    }),
    ("a ruler at the end", |pem| format!("{pem}--------------------").into()),
    ("no final newline", |pem| pem.trim_end().into()),
    ("END glued to BEGIN", |pem| pem.replace("-----\n-----", "----------").into()),
    ("one line", |pem| pem.replace('\n', " ").into()),
    ("a JSON string", |pem| format!("{pem:?}").into()),
    ("base64 of the file", |pem| base64(pem).into()),
    ("base64 of a UTF-16 file", |pem| {
        base64(utf16(&format!("\u{feff}{pem}"), u16::to_le_bytes)).into()
    }),
];

#[tokio::test]
async fn layout_makes_no_difference_to_cert_key_or_ca() {
    let ca = Authority::new("root").intermediate("issuer");
    let (server, issued, dir) = (server(&ca).await, ca.issue(Leaf::client()), Scratch::new());
    let roots = ca.root_pem() + &Authority::new("other").root_pem();
    for (name, layout) in LAYOUTS {
        let files = dir.files([issued.chain_pem().as_str(), issued.key_pem(), &roots].map(layout));
        assert_presents(name, files.clone(), &server, issued.serial()).await;
        assert_eq!(load(files).await.unwrap().current().roots().count(), 2, "{name}");
    }
}

#[tokio::test]
async fn der_works_alone_joined_or_as_bare_base64() {
    let ca = Authority::new("root");
    let (server, dir) = (server(&ca).await, Scratch::new());
    let read = |name| std::fs::read(fixture(name)).unwrap();
    let roots = [read("ca-crt.der"), der(&ca.root_pem())].concat();
    let parts = [read("p256-crt.der"), read("p256-pkcs8.der"), roots];
    let serial = serial("p256.crt");
    assert_presents("DER", dir.files(parts.clone()), &server, &serial).await;
    let echoed = parts.clone().map(|part| [part, b"\n".into()].concat());
    assert_presents("with a newline", dir.files(echoed), &server, &serial).await;
    assert_presents("base64", dir.files(parts.map(base64)), &server, &serial).await;
}

#[tokio::test]
async fn chain_root_and_key_share_a_file_in_any_order() {
    let upper = Authority::new("root").intermediate("upper");
    let lower = upper.intermediate("lower");
    let (server, issued, dir) = (server(&lower).await, lower.issue(Leaf::client()), Scratch::new());
    let root = lower.root_pem();
    let mut blocks = [issued.leaf_pem(), lower.pem(), upper.pem(), &root, issued.key_pem()];
    for seed in 0..12 {
        fastrand::Rng::with_seed(seed).shuffle(&mut blocks);
        let both = dir.write("both", blocks.concat());
        let files = Files::new(&both, &both, dir.write("ca", &root));
        assert_presents(&format!("seed {seed}"), files.clone(), &server, issued.serial()).await;
        let sent = load(files).await.unwrap().current();
        let sent: Vec<_> = sent.intermediates().iter().map(|each| each.der().to_vec()).collect();
        assert_eq!(sent, [der(lower.pem()), der(upper.pem())]);
    }
}

#[tokio::test]
async fn the_anchor_may_be_an_intermediate_or_in_a_directory() {
    let ca = Authority::new("root").intermediate("issuer");
    let (server, issued, dir) = (server(&ca).await, ca.issue(Leaf::client()), Scratch::new());
    let files = dir.files([issued.chain_pem().as_str(), issued.key_pem(), ca.pem()]);
    assert_presents("an intermediate", files, &server, issued.serial()).await;

    dir.write("cas/other.pem", text("ca.crt"));
    std::os::unix::fs::symlink(dir.write("root", ca.root_pem()), dir.path("cas/1a2b3c4d.0"))
        .unwrap();
    let files = Files::new(dir.path("cert"), dir.path("key"), dir.path("cas"));
    assert_presents("a directory", files, &server, issued.serial()).await;
}

#[tokio::test]
async fn a_trusted_certificate_that_allows_servers_is_a_root() {
    let ca = Authority::new("root");
    let (server, issued, dir) = (server(&ca).await, ca.issue(Leaf::client()), Scratch::new());
    for settings in ["alias", "for-servers", "for-any"] {
        let [cert, root] = [issued.leaf_pem(), ca.pem()].map(|pem| trusted(pem, settings));
        let files = dir.files([cert.as_str(), issued.key_pem(), &root]);
        assert_presents(settings, files, &server, issued.serial()).await;
    }
}

#[tokio::test]
async fn utf16_with_no_byte_order_mark_is_named_as_the_cause() {
    let world = crate::support::World::new(crate::server::Wire::Http1).await;
    std::fs::write(world.dir.ca(), utf16(&world.ca.root_pem(), u16::to_le_bytes)).unwrap();
    let error = world.keys.reload().await.unwrap_err().to_string();
    assert!(error.contains("UTF-16") && error.contains("save it as UTF-8"), "{error}");
}

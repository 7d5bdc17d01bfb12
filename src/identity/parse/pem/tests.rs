use fastrand::Rng;
use rustls::pki_types::CertificateDer;

use super::*;

const BLOCKS: [&str; 3] = [
    include_str!("../../../../certs-test/ca.crt"),
    include_str!("../../../../certs-test/p256.crt"),
    include_str!("../../../../certs-test/ed25519.crt"),
];

fn read(bytes: &[u8]) -> Result<Vec<Vec<u8>>, Finding> {
    Ok(items(bytes, &mut Vec::new())?.iter().map(|item| item.der.to_vec()).collect())
}

#[test]
fn any_layout_gives_the_same_blocks() {
    let expected =
        BLOCKS.map(|pem| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap().to_vec());
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let mut text = String::new();
        for block in BLOCKS {
            text += ["", "\u{feff}", "# a root\n", "Bag Attributes\r\n"][rng.usize(..4)];
            for line in block.lines() {
                text += line;
                text += ["", "\n", "\r\n", "\r", " \n\t", "\n\n", "\\n", "\u{a0}"][rng.usize(..8)];
            }
        }
        assert_eq!(read(text.as_bytes()).unwrap(), expected, "seed {seed}");
    }
}

#[test]
fn a_cut_is_an_error_unless_it_is_between_blocks() {
    let text = BLOCKS[..2].concat();
    for cut in 0..text.len() {
        let whole = [BLOCKS[0], &text].iter().any(|end| end.trim_end() == text[..cut].trim_end());
        assert_eq!(read(&text.as_bytes()[..cut]).is_ok(), whole, "cut at {cut}");
    }
}

#[test]
fn one_damaged_byte_never_hides_a_block() {
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let mut bytes = BLOCKS.concat().into_bytes();
        let at = rng.usize(..bytes.len());
        match rng.u8(..3) {
            0 => bytes[at] = rng.u8(..),
            1 => bytes.insert(at, rng.u8(..)),
            _ => drop(bytes.remove(at)),
        }
        let mut notes = Vec::new();
        if let Ok(items) = items(&bytes, &mut notes) {
            assert_eq!(items.len() + notes.len(), BLOCKS.len(), "seed {seed}");
        }
    }
}

//! Reads a directory of CA certificates. It blocks.

use std::fs;
use std::io;
use std::path::Path;

use crate::error::finding::{Fault, Finding};
use crate::refresh::read::{explain, read_file};
use crate::util::encoding::to_utf8;
use crate::util::named_bytes::NamedBytes;

/// The certificate files directly inside a CA directory.
pub(crate) fn read_roots(
    directory: &Path,
    notes: &mut Vec<Finding>,
) -> Result<Vec<NamedBytes>, Finding> {
    let unreadable = |cause: &str| {
        Finding::critical(Fault::Unreadable, cause, "keep only CA certificates in it").at(directory)
    };
    let entries = fs::read_dir(directory).and_then(|entries| {
        entries
            .take(MAX_DIRECTORY_ENTRIES + 1)
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<Vec<_>>>()
    });
    let mut paths = entries.map_err(|error| explain(directory, &error))?;
    if paths.len() > MAX_DIRECTORY_ENTRIES {
        return Err(unreadable("the directory has more than 4096 entries"));
    }
    paths.sort();
    let mut sources = Vec::new();
    let mut total = 0;
    // Hidden names are editors' leftovers, or Kubernetes's own `..data`.
    for path in paths.iter().filter(|path| {
        path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
    }) {
        let by_name = path
            .extension()
            .is_some_and(|end| ["pem", "crt", "cer", "der"].iter().any(|known| end == *known));
        let by_content = |source: &NamedBytes| {
            source.bytes.starts_with(b"\x30\x82")
                || to_utf8(&source.bytes).windows(10).any(|text| text == b"-----BEGIN")
        };
        match read_file(path) {
            Ok(source) if by_name || by_content(&source) => {
                total += source.bytes.len();
                sources.push(source);
            }
            Err(finding) if by_name && finding.fault() != Fault::Missing => return Err(finding),
            other => {
                let why = other.map_or_else(
                    |finding| finding.cause().to_owned(),
                    |_| "it holds no certificate".into(),
                );
                let fix = "move it out of the CA directory";
                notes.push(Finding::skipped(format!("left out: {why}"), fix).at(path));
            }
        }
        if total > MAX_DIRECTORY_BYTES {
            return Err(unreadable("the directory's certificates take more than 16 MiB"));
        }
    }
    if sources.is_empty() {
        let fix = "put the CA certificates directly into it, or name a file";
        return Err(Finding::critical(Fault::Empty, "the directory holds no certificate", fix)
            .at(directory));
    }
    Ok(sources)
}

const MAX_DIRECTORY_ENTRIES: usize = 4096;
const MAX_DIRECTORY_BYTES: usize = 16 << 20;

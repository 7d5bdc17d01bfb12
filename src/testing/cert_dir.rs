use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use tempfile::TempDir;

use super::authority::Issued;
use crate::source::files::paths::Files;
use crate::util::sync::lock;

/// A temporary directory with `cert.pem`, `key.pem` and `ca.pem`, which it rewrites as a real
/// writer would. It is removed when dropped.
#[derive(Debug)]
pub struct CertDir {
    root: TempDir,
    writer: Writer,
    /// What was last written, and how many times.
    state: Mutex<(Issued, String, u64)>,
}

/// How new files arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Writer {
    /// consul-template with a template for each file: a temporary file and a rename, with the
    /// certificate before the key.
    Rename,
    /// consul-template's `writeToFile`: key, CA and leaf are overwritten, then the chain appended.
    InPlace,
    /// A Kubernetes secret volume: a new directory, and a swap of the `..data` link.
    Kubernetes,
    /// certbot: numbered files in another directory, and links that are made anew.
    Certbot,
    /// The directory is deleted and made again.
    Recreate,
}

impl Writer {
    /// Every writer.
    pub const ALL: &[Self] =
        &[Self::Rename, Self::InPlace, Self::Kubernetes, Self::Certbot, Self::Recreate];
}

impl CertDir {
    /// Writes the first set of files.
    pub fn new(writer: Writer, issued: &Issued, ca_pem: &str) -> Self {
        let root = tempfile::tempdir().expect("a temporary directory can be made");
        let dir = Self { root, writer, state: Mutex::new((issued.clone(), ca_pem.into(), 0)) };
        dir.rotate(issued);
        dir
    }

    /// The three files, for a keyloader.
    pub fn files(&self) -> Files {
        Files::new(self.cert(), self.key(), self.ca())
    }

    /// The certificate's file.
    pub fn cert(&self) -> PathBuf {
        self.live().join(CERT)
    }

    /// The key's file.
    pub fn key(&self) -> PathBuf {
        self.live().join(KEY)
    }

    /// The CA file.
    pub fn ca(&self) -> PathBuf {
        self.live().join(CA)
    }

    /// A directory above the files, for whatever else a test needs.
    pub fn path(&self) -> &Path {
        self.root.path()
    }

    /// Writes the set again with a new certificate and key.
    pub fn rotate(&self, issued: &Issued) {
        self.update(|state| state.0 = issued.clone());
    }

    /// Writes the set again with new trust roots.
    pub fn set_ca(&self, ca_pem: &str) {
        self.update(|state| state.1 = ca_pem.into());
    }

    /// Replaces any one file by a rename.
    pub fn replace(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        rename_into(path.as_ref(), content.as_ref()).expect("the file can be written");
    }

    fn live(&self) -> PathBuf {
        self.path().join("live")
    }

    fn update(&self, change: impl FnOnce(&mut (Issued, String, u64))) {
        let mut state = lock(&self.state);
        change(&mut state);
        state.2 += 1;
        self.write(&state.0, &state.1, state.2).expect("the files can be written");
    }

    fn write(&self, issued: &Issued, ca: &str, version: u64) -> io::Result<()> {
        let live = self.live();
        let chain = issued.chain_pem();
        let set = [(CERT, chain.as_str()), (KEY, issued.key_pem()), (CA, ca)];
        if self.writer == Writer::Recreate && live.exists() {
            fs::remove_dir_all(&live)?;
        }
        fs::create_dir_all(&live)?;
        match self.writer {
            Writer::Rename | Writer::Recreate => set
                .iter()
                .try_for_each(|(name, text)| rename_into(&live.join(name), text.as_bytes())),
            Writer::InPlace => {
                let (leaf, intermediates) = chain.split_at(issued.leaf_pem().len());
                [(KEY, issued.key_pem()), (CA, ca), (CERT, leaf)]
                    .iter()
                    .try_for_each(|(name, text)| fs::write(live.join(name), text))?;
                fs::OpenOptions::new()
                    .append(true)
                    .open(live.join(CERT))?
                    .write_all(intermediates.as_bytes())
            }
            Writer::Kubernetes => {
                let data = format!("..{version}");
                fs::create_dir(live.join(&data))?;
                set.iter()
                    .try_for_each(|(name, text)| fs::write(live.join(&data).join(name), text))?;
                symlink(&data, live.join("..data_tmp"))?;
                fs::rename(live.join("..data_tmp"), live.join("..data"))?;
                match version {
                    1 => set.iter().try_for_each(|(name, _)| {
                        symlink(format!("..data/{name}"), live.join(name))
                    }),
                    _ => fs::remove_dir_all(live.join(format!("..{}", version - 1))),
                }
            }
            Writer::Certbot => {
                fs::create_dir_all(self.path().join("archive"))?;
                set.iter().try_for_each(|(name, text)| {
                    let target = format!("../archive/{version}-{name}");
                    fs::write(live.join(&target), text)?;
                    if version > 1 {
                        fs::remove_file(live.join(name))?;
                    }
                    symlink(target, live.join(name))
                })
            }
        }
    }
}

fn rename_into(path: &Path, content: &[u8]) -> io::Result<()> {
    let temporary = path.with_file_name(fastrand::u32(..).to_string());
    fs::write(&temporary, content)?;
    fs::rename(temporary, path)
}

const CERT: &str = "cert.pem";
const KEY: &str = "key.pem";
const CA: &str = "ca.pem";

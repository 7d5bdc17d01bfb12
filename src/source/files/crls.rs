//! Files of revocation lists, which can be too large to read and parse at every poll.

use std::collections::HashMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::error::finding::Finding;
use crate::identity::crl::{CrlFile, MAX_CRL_MIB};
use crate::refresh::read::read_file_up_to;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

/// Reads each file again only when it may have changed, and remembers its last good content.
#[derive(Default)]
pub(super) struct CrlCache {
    latest: Mutex<HashMap<PathBuf, Cached>>,
    last_good: Mutex<HashMap<PathBuf, Arc<CrlFile>>>,
}

#[derive(Clone)]
struct Cached {
    file: Arc<CrlFile>,
    /// `None` where only reading can tell whether the file is the same.
    stamp: Option<Stamp>,
}

/// Device, inode, size, and the time of the last change in seconds and nanoseconds.
type Stamp = (u64, u64, u64, i64, i64);

impl CrlCache {
    /// Blocks.
    pub(super) fn read(&self, path: &Path) -> Result<Arc<CrlFile>, Finding> {
        let known = lock(&self.latest).get(path).cloned();
        let stamp = path.metadata().ok().as_ref().and_then(stamp);
        if let Some(known) = known.as_ref().filter(|known| stamp.is_some() && known.stamp == stamp)
        {
            return Ok(known.file.clone());
        }
        let read = read_crl(path)?;
        // The known one has been parsed already.
        let file = known.map(|known| known.file).filter(|known| *known == read).unwrap_or(read);
        lock(&self.latest).insert(path.to_owned(), Cached { file: file.clone(), stamp });
        Ok(file)
    }

    /// Blocks.
    pub(super) fn keep_if_good(&self, file: &Arc<CrlFile>) -> Result<(), Finding> {
        file.validate()?;
        lock(&self.last_good).insert(file.content().path.clone(), file.clone());
        Ok(())
    }

    pub(super) fn last_good(&self, path: &Path) -> Option<Arc<CrlFile>> {
        lock(&self.last_good).get(path).cloned()
    }
}

/// Blocks.
pub(super) fn read_crl(path: &Path) -> Result<Arc<CrlFile>, Finding> {
    Ok(Arc::new(CrlFile::new(read_file_up_to(path, MAX_CRL_MIB << 20)?)))
}

/// A file that has just changed could change again within the same tick of its clock.
fn stamp(file: &Metadata) -> Option<Stamp> {
    let at_rest = file.ctime() < Timestamp::now().unix() - 2;
    let stamp = (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    (at_rest && file.len() > ALWAYS_READ_BYTES).then_some(stamp)
}

/// Network file systems can report stale times, so small files are simply read.
const ALWAYS_READ_BYTES: u64 = 1 << 20;

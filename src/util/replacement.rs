//! Replaces a file in one step that outlasts a crash. All of it blocks.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// A new file of mode 0600 beside the one that it is to replace. It is removed if it is dropped.
pub(crate) struct Replacement {
    new: NamedTempFile,
    path: PathBuf,
}

impl Replacement {
    pub(crate) fn of(path: &Path) -> io::Result<Self> {
        let new = tempfile::Builder::new().prefix(PREFIX).tempfile_in(directory_of(path))?;
        Ok(Self { new, path: path.into() })
    }

    /// For its owner and mode.
    #[cfg(feature = "consul")]
    pub(crate) fn file(&self) -> &File {
        self.new.as_file()
    }

    pub(crate) fn commit(mut self, content: &[u8]) -> io::Result<()> {
        self.new.write_all(content)?;
        self.new.as_file().sync_all()?;
        self.new.persist(&self.path)?;
        File::open(directory_of(&self.path))?.sync_all()
    }
}

/// Removes what writers that were killed have left. Only for a directory with one writer.
#[cfg(feature = "commands")]
pub(crate) fn remove_leftovers(directory: &Path) -> io::Result<()> {
    for entry in directory.read_dir()? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(PREFIX) {
            std::fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."))
}

const PREFIX: &str = ".freshtls-new-";

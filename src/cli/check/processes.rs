//! Finds running programs through Linux's `/proc`. Elsewhere it finds none. All of it blocks.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::config::agent::Agent;

pub(crate) struct Process {
    pub(super) id: u32,
    pub(super) started: SystemTime,
    /// The values of its `-config` or `--config` flags.
    pub(super) configs: Vec<PathBuf>,
}

/// Each process of `program` whose first argument is `command`.
pub(crate) fn running(program: &str, command: &str) -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| {
            Process::read(entry.file_name().to_str()?.parse().ok()?, program, command)
        })
        .collect()
}

impl Process {
    fn read(id: u32, program: &str, command: &str) -> Option<Self> {
        let directory = Path::new("/proc").join(id.to_string());
        let line = fs::read(directory.join("cmdline")).ok()?;
        let mut words = line.split(|byte| *byte == 0);
        if Path::new(OsStr::from_bytes(words.next()?)).file_name()? != program
            || words.next()? != command.as_bytes()
        {
            return None;
        }
        let mut configs = Vec::new();
        while let Some(word) = words.next() {
            let value = match word.strip_prefix(b"--config").or(word.strip_prefix(b"-config")) {
                Some([]) => words.next()?,
                Some([b'=', value @ ..]) => value,
                _ => continue,
            };
            configs.extend(directory.join("cwd").join(OsStr::from_bytes(value)).canonicalize());
        }
        Some(Self { id, started: start_time(id)?, configs })
    }

    /// Its config, if that can be read and has it serve `cert`.
    pub(crate) fn config_of(&self, cert: &Path) -> Option<Agent> {
        let mut agent = Agent::default();
        for config in &self.configs {
            agent.merge(config).ok()?;
        }
        let served =
            Path::new(&format!("/proc/{}/cwd", self.id)).join(agent.text("tls.cert_file")?);
        (served.canonicalize().ok()? == cert.canonicalize().ok()?).then_some(agent)
    }

    /// Whether it reads `config`, a file in that directory, or the directory of that file.
    pub(super) fn uses(&self, config: &Path) -> bool {
        let Ok(config) = config.canonicalize() else { return false };
        self.configs.iter().any(|own| {
            *own == config || own.parent() == Some(&config) || config.parent() == Some(own)
        })
    }
}

pub(crate) fn start_time(id: u32) -> Option<SystemTime> {
    let uptime: f64 = fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
    // The program's name comes second, and may hold anything.
    let status = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    let ticks: f64 = status.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
    let age = uptime - ticks / rustix::param::clock_ticks_per_second() as f64;
    SystemTime::now().checked_sub(Duration::try_from_secs_f64(age.max(0.0)).ok()?)
}

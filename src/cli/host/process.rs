//! A running program, through Linux's `/proc`. Elsewhere none is found.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use zeroize::Zeroizing;

use crate::config::agent::go_bool;
use crate::config::env_file::parse_variables;

pub(crate) struct Process {
    pub(crate) id: u32,
    pub(crate) started: SystemTime,
    /// Those after the command.
    arguments: Vec<String>,
}

/// Each process of `program` whose first argument is `command`.
pub(crate) fn running(program: &str, command: &str) -> Vec<Process> {
    let mut found = Vec::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Ok(id) = entry.file_name().to_string_lossy().parse() {
            found.extend(Process::read(id, program, command));
        }
    }
    found
}

impl Process {
    /// `None` for another program, and for a process that has just ended.
    fn read(id: u32, program: &str, command: &str) -> Option<Self> {
        let line = fs::read(format!("/proc/{id}/cmdline")).ok()?;
        let line = String::from_utf8_lossy(&line);
        let mut words = line.split_terminator('\0');
        if Path::new(words.next()?).file_name()? != program || words.next()? != command {
            return None;
        }
        Some(Self { id, started: start_time(id)?, arguments: words.map(Into::into).collect() })
    }

    /// The values of those flags, in their order. Each may have one dash or two.
    pub(crate) fn values(&self, flags: &[&str]) -> Vec<&str> {
        let mut values = Vec::new();
        for (index, word) in self.arguments.iter().enumerate() {
            match split_flag(word).filter(|(name, _)| flags.contains(name)) {
                Some((_, Some(value))) => values.push(value),
                Some((_, None)) => values.extend(self.arguments.get(index + 1).map(String::as_str)),
                None => {}
            }
        }
        values
    }

    pub(crate) fn value(&self, flag: &str) -> Option<&str> {
        self.values(&[flag]).pop()
    }

    /// A flag that is true unless it has a value after `=`.
    pub(crate) fn switch(&self, flag: &str) -> Option<bool> {
        let mut flags = self.arguments.iter().filter_map(|word| split_flag(word));
        let (_, value) = flags.rfind(|(name, _)| *name == flag)?;
        value.map_or(Some(true), go_bool)
    }

    /// The files that those flags name.
    pub(crate) fn paths(&self, flags: &[&str]) -> Vec<PathBuf> {
        self.values(flags).into_iter().map(|path| self.path(path)).collect()
    }

    /// `None` if only root and its own user may read them.
    pub(crate) fn variables(&self) -> Option<Vec<(String, String)>> {
        let path = self.entry("environ");
        let mut variables = parse_variables(&Zeroizing::new(fs::read(&path).ok()?), &path).ok()?;
        for (name, value) in &mut variables {
            if !value.is_empty() && NAMES_OF_FILES.iter().any(|end| name.ends_with(end)) {
                *value = self.path(&*value).to_string_lossy().into();
            }
        }
        Some(variables)
    }

    /// Where we find the file that it means by `path`, from its own directory and in its own mounts.
    pub(crate) fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let ours = self.entry("cwd").read_link().unwrap_or(self.entry("cwd")).join(path);
        let root = self.entry("root");
        let theirs = root.join(ours.strip_prefix("/").unwrap_or(&ours));
        let is_ours = match theirs.exists() {
            true => is_same_file(&theirs, &ours),
            false => !root.exists() || is_same_file(&root, Path::new("/")),
        };
        if is_ours { ours } else { theirs }
    }

    /// Whether its loopback addresses are ours, as far as we may know.
    pub(crate) fn shares_our_network(&self) -> bool {
        match (self.entry("ns/net").read_link(), fs::read_link("/proc/self/ns/net")) {
            (Ok(theirs), Ok(ours)) => theirs == ours,
            (Err(_), _) | (_, Err(_)) => true,
        }
    }

    /// The one address at which its network has a listener on `port`. A config may have a template
    /// in its place.
    pub(crate) fn address_of_port(&self, port: u16) -> Option<IpAddr> {
        let mut found = Vec::new();
        for table in ["net/tcp", "net/tcp6"] {
            let text = fs::read_to_string(self.entry(table)).unwrap_or_default();
            found.extend(text.lines().filter_map(|line| listening_address(line, port)));
        }
        found.dedup();
        if let [address] = found[..] { Some(address) } else { None }
    }

    pub(crate) fn entry(&self, name: &str) -> PathBuf {
        Path::new("/proc").join(self.id.to_string()).join(name)
    }

    /// When `file` changed, if that was after this process had started.
    pub(crate) fn change_since_start(&self, file: &Path) -> Option<SystemTime> {
        // A rename or a swapped link leaves the time of the content as it was.
        let times = [file.metadata(), file.symlink_metadata()].into_iter().flatten();
        let changed =
            times.map(|it| Duration::new(it.ctime() as u64, it.ctime_nsec() as u32)).max()?;
        let changed = SystemTime::UNIX_EPOCH.checked_add(changed)?;
        // The kernel tells a start only to a hundredth of a second.
        (changed > self.started + Duration::from_millis(50)).then_some(changed)
    }
}

/// Whether `config` is one of `own`, a file that one of them holds, or the directory of one.
pub(crate) fn is_among(config: &Path, own: &[PathBuf]) -> bool {
    let is_in = |file: &Path, directory: &Path| {
        let parent = std::path::absolute(file).unwrap_or(file.into());
        parent.parent().is_some_and(|parent| is_same_file(parent, directory))
    };
    let is_read = config.extension().is_some_and(|it| it == "hcl" || it == "json");
    own.iter().any(|own| {
        is_same_file(own, config)
            || (is_read && is_in(config, own))
            || (own.is_file() && is_in(own, config))
    })
}

pub(crate) fn is_same_file(one: &Path, other: &Path) -> bool {
    match (one.metadata(), other.metadata()) {
        (Ok(one), Ok(other)) => (one.dev(), one.ino()) == (other.dev(), other.ino()),
        (Err(_), _) | (_, Err(_)) => false,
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

fn split_flag(word: &str) -> Option<(&str, Option<&str>)> {
    let flag = word.strip_prefix("--").or(word.strip_prefix('-'))?;
    Some(flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value))))
}

/// A line of `/proc/net/tcp` has the address as words of 32 bits, in hex and in the host's order.
fn listening_address(line: &str, port: u16) -> Option<IpAddr> {
    let [_, local, _, "0A", ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let hex = local.strip_suffix(&format!(":{port:04X}"))?;
    let mut bytes = Vec::new();
    for start in (0..hex.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(hex.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(four) => Some(Ipv4Addr::from(four).into()),
        Err(_) => Some(Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical()),
    }
}

const NAMES_OF_FILES: [&str; 5] =
    ["_CACERT", "_CAPATH", "_CLIENT_CERT", "_CLIENT_KEY", "_TOKEN_FILE"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_read_as_go_reads_them() {
        let line = "-config a --config=b -consul-ssl -vault-enabled=false -config-file c";
        let arguments = line.split(' ').map(Into::into).collect();
        let process = Process { id: 0, started: SystemTime::now(), arguments };
        assert_eq!(process.values(&["config"]), ["a", "b"]);
        let switches = ["consul-ssl", "vault-enabled", "server"].map(|it| process.switch(it));
        assert_eq!(switches, [Some(true), Some(false), None]);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_listeners_address_is_found_by_its_port() {
        let listener = std::net::TcpListener::bind("127.0.0.7:0").unwrap();
        let address = listener.local_addr().unwrap();
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        assert!(
            table.lines().any(|it| listening_address(it, address.port()) == Some(address.ip()))
        );
    }
}

use std::process::Stdio;
use std::time::Duration;

use freshtls::testing::CertDir;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStderr, Command};

pub(crate) const PATIENCE: Duration = Duration::from_secs(40);

pub(crate) fn freshtls(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_freshtls"));
    command.args(arguments).env_clear().kill_on_drop(true).stdin(Stdio::null());
    command
}

pub(crate) fn with_files(arguments: &[&str], dir: &CertDir) -> Command {
    let mut command = freshtls(arguments);
    command.arg("--cert").arg(dir.cert()).arg("--key").arg(dir.key()).arg("--ca").arg(dir.ca());
    command
}

/// The same command, after a line of shell.
pub(crate) fn after(shell: &str, command: &Command) -> Command {
    let (mut wrapped, command) = (Command::new("/bin/sh"), command.as_std());
    wrapped.args(["-c", &format!("{shell}; exec \"$@\""), "sh"]).env_clear().kill_on_drop(true);
    wrapped.arg(command.get_program()).args(command.get_args());
    wrapped
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ended {
    #[track_caller]
    pub(crate) fn assert_code(&self, code: i32) {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
    }
}

pub(crate) async fn finish(command: &mut Command) -> Ended {
    let output = tokio::time::timeout(PATIENCE, command.output()).await.unwrap().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ended {
        code: output.status.code().unwrap(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

/// A command that keeps running.
pub(crate) struct Running {
    pub(crate) child: Child,
    log: Lines<BufReader<ChildStderr>>,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        Self::writing_to(Stdio::null(), command)
    }

    pub(crate) fn writing_to(stdout: Stdio, command: &mut Command) -> Self {
        let mut child = command.stdout(stdout).stderr(Stdio::piped()).spawn().unwrap();
        Self { log: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    /// Waits for a line of the log with `marker`, and returns the word after it, up to any slash.
    pub(crate) async fn logged(&mut self, marker: &str) -> String {
        self.logged_word(marker).await.split('/').next().unwrap().into()
    }

    /// As [`logged`](Self::logged), for a word that may be a path.
    pub(crate) async fn logged_word(&mut self, marker: &str) -> String {
        let line = self.logged_line(marker).await;
        line.split_once(marker).unwrap().1.split([' ', ',']).next().unwrap().into()
    }

    pub(crate) async fn logged_line(&mut self, marker: &str) -> String {
        let mut earlier = Vec::new();
        while let Ok(Ok(Some(line))) = tokio::time::timeout(PATIENCE, self.log.next_line()).await {
            if line.contains(marker) {
                return line;
            }
            earlier.push(line);
        }
        panic!("{marker:?} was never logged: {earlier:#?}");
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.child.id().unwrap() as i32).unwrap(), signal).unwrap();
    }

    pub(crate) async fn exit_code(mut self) -> Option<i32> {
        tokio::time::timeout(PATIENCE, self.child.wait()).await.unwrap().unwrap().code()
    }
}

pub(crate) async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    while !condition().await {
        assert!(tokio::time::Instant::now() < deadline, "it never came true that {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// The whole response to a plain GET.
pub(crate) async fn plain_get(address: &str, path: &str) -> String {
    let mut stream = tokio::net::TcpStream::connect(address).await.unwrap();
    stream
        .write_all(
            format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
                .as_bytes(),
        )
        .await
        .unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

//! Builds and drives client.go.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use crate::measure::cpu_of;
use crate::rig::Rig;

pub(crate) struct GoClient(Child);

impl GoClient {
    /// On one thread, as the Rust clients are.
    pub(crate) fn start(rig: &Rig, reconnect: bool) -> Self {
        let program = concat!(env!("CARGO_TARGET_TMPDIR"), "/go-client");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/compare/client.go");
        let built = Command::new("go")
            .args(["build", "-o", program, source])
            .envs([("CGO_ENABLED", "0"), ("GOTOOLCHAIN", "local"), ("GOPROXY", "off")])
            .status();
        assert!(built.expect("scripts/bench installs go").success());
        let child = Command::new(program)
            .arg(rig.url())
            .args([rig.client.cert(), rig.client.key(), rig.client.ca()])
            .arg(if reconnect { "close" } else { "keep" })
            .env("GOMAXPROCS", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        Self(child.unwrap())
    }

    /// In microseconds.
    pub(crate) fn cpu_per_call(&mut self, calls: usize) -> f64 {
        let (before, mut answer) = (cpu_of(self.0.id()), String::new());
        writeln!(self.0.stdin.as_mut().unwrap(), "{calls}").unwrap();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut answer).unwrap();
        assert_eq!(answer, "done\n");
        (cpu_of(self.0.id()) - before).as_secs_f64() * 1e6 / calls as f64
    }
}

impl Drop for GoClient {
    /// Waiting closes its stdin, which ends it.
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

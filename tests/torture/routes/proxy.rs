//! The `freshtls proxy` process of a site, as its admin port shows it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub(super) struct Proxy {
    process: Child,
    admin: String,
}

impl Proxy {
    /// Returns once every route serves. Blocks.
    pub(super) fn start(route_file: &Path) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_freshtls"));
        command.args(["proxy", "--metrics", "127.0.0.1:0", "--config"]).arg(route_file);
        let mut process = command.env_clear().stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let admin = log.find_map(|line| {
            let (_, url) = line.split_once("metrics are at http://")?;
            Some(url.trim_end_matches("/metrics").to_owned())
        });
        std::thread::spawn(move || log.count());
        Self { process, admin: admin.expect("the proxy starts") }
    }

    pub(super) fn id(&self) -> u32 {
        self.process.id()
    }

    pub(super) fn hang_up(&self) {
        kill_process(Pid::from_child(&self.process), Signal::HUP).unwrap();
    }

    /// Blocks for the moment that the proxy takes to answer.
    pub(super) fn status(&self) -> Value {
        let mut admin = TcpStream::connect(&self.admin).unwrap();
        admin.write_all(b"GET /status HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n").unwrap();
        let mut reply = String::new();
        admin.read_to_string(&mut reply).unwrap();
        serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    /// The status of each route that serves.
    pub(super) fn routes(&self) -> Vec<Value> {
        serde_json::from_value(self.status()["routes"].take()).unwrap()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

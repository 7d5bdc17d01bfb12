//! The proxies that are compared, each with one worker and upstream keep-alive.

use std::process::Command;

use crate::rig::{Build, Rig, Server, free_port, socket_path};

/// What they are asked to do.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub(crate) host: &'static str,
    pub(crate) upstream: u16,
    pub(crate) on_unix: bool,
}

impl Route {
    pub(crate) fn to(upstream: u16) -> Self {
        Self { host: "127.0.0.1", upstream, on_unix: false }
    }

    /// The two peers, and then each build of ours.
    pub(crate) async fn contenders(self, rig: &Rig) -> (Vec<&'static str>, Vec<Server>) {
        let mut names = vec!["nginx", "haproxy"];
        let mut servers = vec![self.nginx(rig, "").await, self.haproxy(rig, "http", "").await];
        for build in Build::all() {
            names.push(build.name);
            servers.push(self.freshtls(rig, &build, "https").await);
        }
        (names, servers)
    }

    /// It has no HTTP/2 towards its upstreams, so it always speaks HTTP/1.1 there.
    pub(crate) async fn nginx(self, rig: &Rig, server_options: &str) -> Server {
        let (cert, key, ca) = (rig.client.cert(), rig.client.key(), rig.client.ca());
        let port = free_port();
        let (listen, Self { host, upstream, .. }) = (self.address(port), self);
        let site = format!(
            "upstream up {{ server {host}:{upstream} {server_options}; keepalive 64; keepalive_requests 100000000; }}
             server {{ listen {listen} backlog=4096; error_log stderr crit; location / {{ proxy_pass https://up; proxy_http_version 1.1;
               client_max_body_size 0; proxy_max_temp_file_size 0; proxy_request_buffering off;
               proxy_set_header Connection ''; proxy_ssl_protocols TLSv1.3; proxy_ssl_verify on; proxy_ssl_name localhost;
               proxy_ssl_certificate {cert:?}; proxy_ssl_certificate_key {key:?}; proxy_ssl_trusted_certificate {ca:?}; }} }}"
        );
        rig.nginx(port, &site).await
    }

    /// `mode` is `http` or `tcp`.
    pub(crate) async fn haproxy(self, rig: &Rig, mode: &str, server_options: &str) -> Server {
        let port = free_port();
        let bind = self.address(port).replace("unix:", "unix@");
        let pair = rig.file("pair.pem", &(rig.issued.chain_pem() + rig.issued.key_pem()));
        let (Self { host, upstream, .. }, ca) = (self, rig.client.ca());
        let (reuse, alpn) =
            if mode == "http" { ("http-reuse always", "alpn h2,http/1.1") } else { ("", "") };
        let config = format!(
            "global\n nbthread 1\n maxconn 4096\nlisten in\n mode {mode}\n {reuse}\n timeout connect 5s\n timeout client 1m\n \
             timeout server 1m\n bind {bind}\n server up {host}:{upstream} ssl {alpn} crt {pair:?} ca-file {ca:?} {server_options}\n"
        );
        let config = rig.file("haproxy.cfg", &config);
        Server::start(Command::new("haproxy").arg("-f").arg(config), port).await
    }

    /// `scheme` is `https` or `tls`.
    pub(crate) async fn freshtls(self, rig: &Rig, build: &Build, scheme: &str) -> Server {
        let port = free_port();
        let to = format!("{scheme}://{}:{}", self.host, self.upstream);
        let mut command = build.proxy(&self.address(port), &to, &rig.client);
        Server::start(command.args(["--server-name", "localhost"]), port).await
    }

    fn address(self, port: u16) -> String {
        if self.on_unix {
            format!("unix:{}", socket_path(port).display())
        } else {
            format!("127.0.0.1:{port}")
        }
    }
}

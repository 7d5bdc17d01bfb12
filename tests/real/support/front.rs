//! nginx and haproxy as TLS servers.

use std::fs;
use std::process::Stdio;

use freshtls::testing::CertDir;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use super::{eventually, free_port};

pub(crate) struct Front {
    pub(crate) url: String,
    child: Child,
    _dir: TempDir,
}

/// `rules` go into its server block, whose root is the directory of `identity`.
pub(crate) async fn nginx(identity: &CertDir, rules: &str) -> Front {
    let port = free_port();
    let (root, cert, key, ca) = (identity.path(), identity.cert(), identity.key(), identity.ca());
    let config = format!(
        r#"daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
            uwsgi_temp_path .; scgi_temp_path .;
            access_log off;
            server {{
                listen 127.0.0.1:{port} ssl http2;
                ssl_certificate {cert:?}; ssl_certificate_key {key:?};
                ssl_client_certificate {ca:?};
                root {root:?};
                {rules}
            }}
        }}"#
    );
    Front::start("nginx", &["-e", "stderr", "-p", ".", "-c"], &config, port).await
}

/// `verify` goes on its bind line. What `rule` does not stop gets 200.
pub(crate) async fn haproxy(identity: &CertDir, verify: &str, rule: &str) -> Front {
    let port = free_port();
    let (pair, ca) = (identity.path().join("pair.pem"), identity.ca());
    let [cert, key] = [identity.cert(), identity.key()].map(|path| fs::read(path).unwrap());
    CertDir::replace(&pair, [cert, key].concat());
    let config = format!(
        "global\n maxconn 100\n nbthread 1\n\
         frontend front\n mode http\n timeout client 1m\n\
         bind 127.0.0.1:{port} ssl crt {pair:?} ca-file {ca:?} {verify}\n\
         {rule}\n http-request return status 200\n"
    );
    Front::start("haproxy", &["-db", "-f"], &config, port).await
}

impl Front {
    async fn start(program: &str, flags: &[&str], config: &str, port: u16) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("config"), config).unwrap();
        let mut command = Command::new(program);
        command.args(flags).arg("config").current_dir(&dir).stdin(Stdio::null());
        let child = command.kill_on_drop(true).spawn().unwrap();
        eventually("it listens", async || TcpStream::connect(("127.0.0.1", port)).await).await;
        Self { url: format!("https://127.0.0.1:{port}"), child, _dir: dir }
    }

    pub(crate) async fn stop(mut self) {
        self.child.kill().await.unwrap();
    }
}

//! A secret that is given in the wrong place is not printed, and `check` sends none.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};

use crate::support::{finish, freshtls, with_files};

#[tokio::test]
async fn no_secrets_out_when_a_key_is_in_a_variable_a_flag_or_a_route() {
    let ca = Authority::new("ca");
    let issued = ca.issue(Leaf::client());
    let dir = CertDir::new(Writer::Rename, &issued, &ca.root_pem());
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let (key, url) = (issued.key_pem(), server.url());
    let call = || {
        let mut command = freshtls(&["call", "vault", "/v1/x"]);
        command.env("VAULT_ADDR", &url).env("VAULT_CACERT", dir.ca());
        command.env("VAULT_CLIENT_CERT", dir.cert()).env("VAULT_CLIENT_KEY", dir.key());
        command
    };
    let mut commands = Vec::new();
    for variable in ["VAULT_CLIENT_KEY", "VAULT_CLIENT_CERT", "VAULT_CACERT", "VAULT_ADDR"] {
        commands.push(call());
        commands.last_mut().unwrap().env(variable, key);
    }
    for flag in ["--key=", "--token-file=", "--timeout=", "--server-name=", ""] {
        commands.push(call());
        commands.last_mut().unwrap().arg(format!("{flag}{key}"));
    }
    commands.push(freshtls(&["proxy", &format!("--config={key}")]));
    commands.push(freshtls(&["check", &format!("--cert={key}")]));
    commands.push(freshtls(&["check", &format!("--nomad-config={key}")]));
    for name in ["key", "timeout", "max_connections"] {
        let path = dir.path().join(format!("{name}.toml"));
        let (cert, ca) = (dir.cert(), dir.ca());
        let route = format!("listen = \"127.0.0.1:0\"\nto = {url:?}\ncert = {cert:?}\nca = {ca:?}");
        CertDir::replace(&path, format!("[[route]]\n{route}\n{name} = {key:?}\n"));
        commands.push(freshtls(&["proxy", "--config", path.to_str().unwrap()]));
    }
    let part = &key.lines().nth(2).unwrap()[..20];
    for mut command in commands {
        let ended = finish(&mut command).await;
        let said = format!("{}{}", ended.stdout, ended.stderr);
        assert!(ended.code != 0 && !said.contains(part), "{command:?}: {ended:?}");
    }
}

#[tokio::test]
async fn check_sends_no_token_to_a_server_that_it_examines() {
    let ca = Authority::new("ca");
    let server = StandIn::builder(Speaks::Http2, &ca).start().await;
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    fs::set_permissions(dir.key(), Permissions::from_mode(0o600)).unwrap();
    let mut command = with_files(&["check", "--connect", &server.url()], &dir);
    command.env("VAULT_ADDR", server.url()).env("CONSUL_HTTP_ADDR", server.url());
    for name in ["NOMAD_TOKEN", "CONSUL_HTTP_TOKEN", "VAULT_TOKEN"] {
        command.env(name, "hunter2");
    }
    finish(&mut command).await.assert_code(0);
    let [seen] = &server.seen()[..] else { panic!("{:?}", server.seen()) };
    assert_eq!((seen.target.as_str(), seen.headers.len()), ("/", 0), "{seen:?}");
}

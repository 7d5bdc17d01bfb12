//! `freshtls renew` when something goes wrong, with nginx as the process.

use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use tokio::process::{Child, Command};

use super::*;
use crate::renew::rig::{Rig, WEB, ends_with};

/// The usual rig, and the port of the nginx that serves its certificate.
struct Site {
    rig: Rig,
    port: u16,
}

impl Deref for Site {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

impl Site {
    async fn new() -> Self {
        Self { rig: Rig::new().await, port: free_port() }
    }

    /// `flags` are split at spaces, and `URL` stands for nginx's.
    fn command(&self, flags: &str) -> Command {
        let web =
            if flags.contains("--config") { "" } else { &format!("{WEB} --verify-timeout 2s") };
        let flags = flags.replace("URL", &format!("https://127.0.0.1:{}#a.test", self.port));
        self.rig.renew(&format!("{web} {flags}"))
    }

    /// Asserts the exit code and a phrase, and returns the serial on disk.
    async fn once(&self, flags: &str, code: i32, says: &str) -> String {
        ends_with(self.command(flags).arg("--once"), code, &[says]).await;
        self.serial().await
    }

    async fn serial(&self) -> String {
        self.leaf("out").await.serial().into()
    }

    async fn nginx(&self) -> Nginx {
        let (dir, port) = (self.path("").display().to_string(), self.port);
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path {dir}/tmp;"))
            .concat();
        let config = format!(
            "daemon off; pid {dir}/nginx.pid; events {{}} http {{ access_log off; {temporary} server {{ listen 127.0.0.1:{port} ssl; \
             ssl_certificate {dir}/out/cert.pem; ssl_certificate_key {dir}/out/key.pem; return 204; }} }}"
        );
        fs::write(self.path("nginx.conf"), config).unwrap();
        let mut command = Command::new("nginx");
        command.arg("-c").arg(self.path("nginx.conf")).arg("-e").arg(self.path("nginx.log"));
        let nginx = Nginx(command.spawn().unwrap());
        until("nginx listens", async || self.path("nginx.pid").exists()).await;
        nginx
    }
}

struct Nginx(Child);

impl Drop for Nginx {
    /// SIGKILL would leave its worker behind.
    fn drop(&mut self) {
        let pid = rustix::process::Pid::from_raw(self.0.id().unwrap() as i32).unwrap();
        rustix::process::kill_process(pid, Signal::TERM).unwrap();
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_good_certificate_is_kept_and_any_difference_brings_another() {
    let rig = Site::new().await;
    let mut serials = vec![rig.once("", 0, "no usable certificate").await];
    let modes = ["out", "out/cert.pem", "out/key.pem"]
        .map(|name| rig.path(name).metadata().unwrap().mode() & 0o777);
    assert_eq!(modes, [0o755, 0o644, 0o600]);
    assert_eq!(rig.once("--key-mode 0640", 0, "").await, serials[0]);
    assert_eq!(rig.path("out/key.pem").metadata().unwrap().mode() & 0o777, 0o640);

    serials.push(rig.once("--force", 0, "asked for").await);
    let names = "--alt-name A.test --alt-name 0:0::1 --alt-name web.test";
    serials.push(rig.once(names, 0, "other names").await);
    assert_eq!(rig.once(names, 0, "").await, serials[2]);
    serials.push(rig.once("", 0, "other names").await);
    serials.push(rig.once("--key-type p384", 0, "type of key").await);
    rig.vault
        .post("pki/roles/ec", json!({"allow_any_name": true, "ttl": "20s", "key_type": "rsa"}))
        .await;
    serials.push(rig.once("", 0, "type of key").await);

    // The root comes first, and the leaf only when other hosts have had time.
    let root = add_issuer(&rig.vault, "second").await;
    rig.vault.post("pki/config/issuers", json!({"default": "second"})).await;
    assert_eq!(rig.once("", 1, "its root is new").await, serials[5]);
    assert!(fs::read_to_string(rig.path("out/ca.pem")).unwrap().contains(&root));
    let running = Running::start(&mut rig.command(""));
    running.logged("wrote serial", 1).await;
    serials.push(rig.once("", 1, "another `freshtls renew`").await);
    serials.dedup();
    assert_eq!(serials.len(), 7);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_leaf_that_nginx_refuses_with_a_400_replaces_no_valid_one() {
    let rig = Site::new().await;
    rig.once("", 0, "wrote serial").await;
    let first = fs::read(rig.path("out/cert.pem")).unwrap();
    let stranger = Pki::named("other").identity("peer");
    let peer = front::nginx(&stranger, "ssl_verify_client on; return 200;").await;
    let flags = format!("--force --try-on {} --ca {}", peer.url, stranger.ca().display());
    rig.once(&flags, 1, "refuses it").await;
    assert_eq!(fs::read(rig.path("out/cert.pem")).unwrap(), first);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_lost_signal_heals_an_ignored_one_is_reported_and_a_harmful_set_is_taken_back() {
    let rig = Site::new().await;
    rig.once("--alt-name a.test --pid-file nginx.pid", 1, "start it, or correct its pid file")
        .await;
    rig.once("--alt-name a.test --pid-file nginx.pid --verify URL", 1, "cannot connect").await;
    let _nginx = rig.nginx().await;
    let usual = "--alt-name a.test --pid-file nginx.pid --verify URL";
    rig.once(usual, 0, "each listener serves").await;

    fs::write(rig.path("deaf"), "echo signalled >> signals").unwrap();
    let mut deaf = rig.command("--alt-name a.test --force --verify URL --once");
    let said =
        String::from_utf8(deaf.args(["--exec", "/bin/sh deaf"]).output().await.unwrap().stderr)
            .unwrap();
    assert!(said.contains("still presents serial"), "{said}");
    assert_eq!(fs::read_to_string(rig.path("signals")).unwrap().lines().count(), 3);
    let good = rig.once(usual, 0, "sent SIGHUP").await;

    // Without that name, no client can verify it.
    assert_eq!(
        rig.once("--pid-file nginx.pid --verify URL", 1, &format!("put serial {good} back")).await,
        good
    );
    assert_eq!(rig.once(usual, 0, "").await, good);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_kill_at_any_point_leaves_a_usable_set() {
    let rig = Site::new().await;
    let began = std::time::Instant::now();
    let (mut serials, whole) = (vec![rig.once("", 0, "").await], began.elapsed());
    let plain = ["cert.pem", "key.pem", "ca.pem"]
        .map(|name| (name, fs::read(rig.path("out").join(name)).unwrap()));
    for round in 0..150 {
        // At times it finds another writer's files, and has to take them over.
        if round % 3 == 0 {
            fs::remove_dir_all(rig.path("out"))
                .and_then(|()| fs::create_dir(rig.path("out")))
                .unwrap();
            plain.iter().for_each(|(name, content)| {
                fs::write(rig.path("out").join(name), content).unwrap()
            });
        }
        let mut child = rig.command("--force --once --log-level error").spawn().unwrap();
        tokio::time::sleep(whole.mul_f64(fastrand::f64() * 1.2) + Duration::from_millis(1)).await;
        child.kill().await.unwrap();
        serials.push(rig.serial().await);
    }
    serials.push(rig.once("--force", 0, "wrote serial").await);
    assert!(fs::read_dir(rig.path("out/.freshtls/cert.pem/sets")).unwrap().count() <= 3);
    serials.sort();
    serials.dedup();
    println!("{} of 150 runs got as far as the swap", serials.len() - 2);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_full_disk_and_a_sealed_vault_lose_nothing() {
    if !in_namespace("credentials::renew_faults::a_full_disk_and_a_sealed_vault_lose_nothing").await
    {
        return;
    }
    let rig = Site::new().await;
    let out = rig.path("out").display().to_string();
    shell(&format!("mkdir {out} && mount -t tmpfs -o size=64k small {out}")).await;
    let first = rig.once("", 0, "").await;
    shell(&format!("! cat /dev/zero > {out}/filler")).await;
    assert_eq!(rig.once("--force", 1, "free some space").await, first);
    shell(&format!("rm {out}/filler")).await;

    rig.vault.post("sys/seal", json!({})).await;
    assert_eq!(rig.once("", 0, "Vault is sealed").await, first);
    assert_eq!(rig.once("--force", 1, "Vault is sealed").await, first);

    let metrics = format!("127.0.0.1:{}", free_port());
    let table = |name| {
        format!(
            "[[certificate]]\nvault_pki = \"pki/ec\"\ncommon_name = \"{name}.test\"\nout = \"{name}\"\n"
        )
    };
    fs::write(
        rig.path("renew.toml"),
        format!("metrics = {metrics:?}\n{}{}", table("a"), table("b")),
    )
    .unwrap();
    let running = Running::start(&mut rig.command("--config renew.toml"));
    running.logged("Vault is sealed", 2).await;
    let page = async |path: &str| curl(&[&format!("http://{metrics}/{path}")]).await;
    assert!(page("health").await.is_err() && page("status").await.unwrap().contains("sealed"));
    // The poll fails first, and the issuance a moment later.
    let failed = "last_step_successful{identity=\"b.test\",step=\"issue\"} 0";
    until("the issuance has failed", async || page("metrics").await.unwrap().contains(failed))
        .await;
    rig.vault.unseal().await;
    until("both have healed", async || {
        page("health").await.is_ok()
            && rig.path("a/key.pem").exists()
            && rig.path("b/key.pem").exists()
    })
    .await;
}

//! Odd certificates, with the `vault` command line and server as the reference. Where Go
//! connects, we connect or name the true cause, and our advice works. Where only we connect,
//! `check` warns.

use std::fmt::Write;

use freshtls::Timestamp;
use freshtls::testing::{Authority, Leaf};
use futures_util::{StreamExt, stream};
use tokio::process::Command;

use crate::support::*;

struct Case {
    /// Shell, with the helpers of against_go.sh. `name` holds the name to ask for, and `listener`
    /// more settings for the server.
    make: &'static str,
    go_connects: bool,
    is_critical: bool,
    /// What we say, and shell that follows our advice. `None` if we have nothing against it.
    refusal: Option<(&'static str, &'static str)>,
}

const fn both(make: &'static str) -> Case {
    Case { make, go_connects: true, is_critical: false, refusal: None }
}

const fn only_go(make: &'static str, says: &'static str, mend: &'static str) -> Case {
    Case { make, go_connects: true, is_critical: true, refusal: Some((says, mend)) }
}

const fn neither(make: &'static str, says: &'static str, mend: &'static str) -> Case {
    Case { make, go_connects: false, is_critical: true, refusal: Some((says, mend)) }
}

const fn only_we(make: &'static str, says: &'static str, mend: &'static str) -> Case {
    Case { make, go_connects: false, is_critical: false, refusal: Some((says, mend)) }
}

/// A fault of the CA file that this connection does not depend on.
const fn warned(make: &'static str, says: &'static str, mend: &'static str) -> Case {
    Case { make, go_connects: true, is_critical: false, refusal: Some((says, mend)) }
}

#[rustfmt::skip]
const THEIRS: &[Case] = &[
    both(""),
    both(r"root s $CA\\n$SAN; cat s.pem >> ca.pem"),
    both("key other P-256; root other; server other; cp s.pem ca.pem"),
    both("key s ed25519; server"),
    both("other P-521; server other $SAN -sha512"),
    both("server ca $SAN -sha512"),
    both("other rsa2048; server other $SAN -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest"),
    both("server ca subjectAltName=DNS:*.vault.test; echo a.vault.test > name"),
    both("server ca subjectAltName=DNS:my_vault.test; echo my_vault.test > name"),
    both("echo 'tls_max_version = \"tls12\"' > listener"),
    neither(r"root s $CA\\nsubjectAltName=DNS:other.test; cat s.pem >> ca.pem", "verify it as other.test", "echo other.test > name"),
    neither(r"sign s $CA\\n$SAN -key s.key -days -1; cat s.pem >> ca.pem", "has expired", "server"),
    neither(r"root s $SAN\\nextendedKeyUsage=clientAuth; cat s.pem >> ca.pem", "does not include serverAuth", "server"),
    only_go(r"server ca $CA\\n$SAN", "add this very certificate", "cat s.pem >> ca.pem"),
    only_go("server ca subjectAltName=DNS:*.test", "two labels after the star", "server"),
    neither("server ca subjectAltName=DNS:*.other.test", "verify it as any.other.test", "echo any.other.test > name"),
    neither("server ca subjectAltName=DNS:127.0.0.1; echo 127.0.0.1 > name", "as a DNS name", "server ca subjectAltName=IP:127.0.0.1"),
    neither("server ca keyUsage=digitalSignature", "no subject alternative name", "server"),
    only_go("other P-224; server other", "CN=other is ECDSA P-224", "server"),
    only_go("other rsa1024; server other", "CN=other is RSA 1024", "server"),
    neither("other secp256k1; server other", "CN=other is ECDSA secp256k1", "server"),
    only_go("key s rsa1024; server", "CN=s is RSA 1024", "key s P-256; server"),
    neither("server ca $SAN -sha1", "signed with SHA-1", "server"),
    neither("other rsa2048; server other $SAN -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:max", "RSA-PSS", "server other"),
    only_go(r"server ca $SAN\\ncertificatePolicies=critical,1.2.3", "certificatePolicies as critical", r"server ca $SAN\\ncertificatePolicies=1.2.3"),
    neither(r"server ca $SAN\\n1.2.3.4=critical,DER:05:00", "a private extension", r"server ca $SAN\\n1.2.3.4=DER:05:00"),
    only_go(r"server_below $CA\\ncertificatePolicies=critical,1.2.3", "CN=middle marks", "server_below $CA"),
    only_go(r"server ca $SAN\\nextendedKeyUsage=anyExtendedKeyUsage", "is \"any\"", r"server ca $SAN\\nextendedKeyUsage=serverAuth"),
    neither(r"server_below $CA\\nextendedKeyUsage=clientAuth", "CN=middle does not include serverAuth", "server_below $CA"),
    neither("server_below basicConstraints=CA:FALSE", "not a CA certificate", "server_below $CA"),
    neither(r"server_below $CA\\nnameConstraints=permitted\;DNS:other.test", "CN=middle (permitted: DNS:other.test) do not allow vault.test", "server_below $CA"),
    neither(r"other P-256 $CA\\nnameConstraints=excluded\;IP:10.0.0.0/255.0.0.0; server other $SAN,IP:10.1.1.1", "(excluded: IP:10.0.0.0/255.0.0.0) do not allow at least one of vault.test, 10.1.1.1", "server other"),
    neither(r"issue stray ca $CA -days -1; server_below $CA\\nnameConstraints=permitted\;DNS:other.test; cat stray.pem >> s.pem", "name constraints", "server_below $CA"),
    neither("other dsa; server other", "CN=s is signed with DSA", "server"),
    neither("issue plain ca basicConstraints=CA:FALSE; cat plain.pem >> ca.pem; server plain", "is in this file, but is not a CA certificate", "server"),
    neither("issue a ca $CA; issue b a $CA; server b; cat a.pem >> s.pem", "(CN=b) is not in this file", "cat b.pem >> s.pem"),
    both("SUBJECT=/CN=ca issue again ca $CA; server again; cat again.pem >> s.pem"),
    neither("issue a ca $CA,pathlen:0; SUBJECT=/CN=a issue b a $CA; server b; cat b.pem a.pem >> s.pem", "pathlen", "server a; cat a.pem >> s.pem"),
    neither(r"SUBJECT=/CN=ca issue again ca $CA\\nextendedKeyUsage=clientAuth; server again; cat again.pem >> s.pem", "does not include serverAuth", "server"),
    neither(r"SUBJECT=/CN=ca issue again ca $CA\\nnameConstraints=permitted\;DNS:other.test; server again; cat again.pem >> s.pem", "the cause is not known. The verifier says", "server"),
    neither("SUBJECT=/ server ca $SAN -sha1", "a certificate with no subject is signed with SHA-1", "server"),
    only_we(r"other P-256 $CA\\n1.2.3.4=critical,DER:05:00; server other", "CN=other marks a private extension (number 1.2.3.4) as critical, which current Go clients", "usual"),
    only_we("other P-256 keyUsage=keyCertSign; server other", "CN=other is an issuer without CA:TRUE, which current Go clients", "usual"),
    only_we(r"other P-256 $CA\\nkeyUsage=digitalSignature; server other", "lacks keyCertSign, which current Go clients", "usual"),
    only_we(r"other P-256 $CA\\nsubjectKeyIdentifier=critical,hash; server other", "subjectKeyIdentifier as critical, which current Go clients", "usual"),
    only_we(r"other P-256 $CA\\nextendedKeyUsage=clientAuth; server other", "lacks serverAuth, which current Go clients", "usual"),
    only_we("other P-256 $CA,pathlen:0; issue m other $CA; server m; cat m.pem >> s.pem", "(pathlen:0), which current Go clients", "server other"),
    only_we("issue m ca $CA -set_serial -77; server m; cat m.pem >> s.pem", "negative serial number, which current Go clients", "server"),
    only_we("issue stray ca $CA -set_serial -77; cat stray.pem >> s.pem", "negative serial number, which current Go clients", "server"),
    only_we(r"issue stray ca $CA\\nsubjectKeyIdentifier=critical,hash; cat stray.pem >> s.pem", "as critical, which current Go clients", "server"),
    both(r"issue stray ca $CA\\n1.2.3.4=critical,DER:05:00 -sha1; cat stray.pem >> s.pem"),
    both("root top; issue m top $CA -sha1; cat m.pem >> ca.pem; server m"),
    only_go(r"issue m ca $CA\\nnameConstraints=permitted\;URI:a.test; server m $SAN,URI:spiffe://a.test/x; cat m.pem >> s.pem", "for URIs", "server m; cat m.pem >> s.pem"),
    neither("issue a ca $CA,pathlen:0; issue b a $CA; server b; cat b.pem a.pem >> s.pem", "pathlen", "server a; cat a.pem >> s.pem"),
    only_go("p=ca; for n in {1..7}; do issue m$n $p $CA; p=m$n; done; server m7; cat m{7..1}.pem >> s.pem", "more than six", "cat m7.pem >> ca.pem"),
    neither("issue middle ca $CA; server middle", "whole chain", "cat middle.pem >> s.pem"),
    neither(
        "printf 'tls_max_version = \"tls12\"\\ntls_cipher_suites = \"TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA\"' > listener",
        "no CBC", ": > listener",
    ),
];

#[rustfmt::skip]
const OURS: &[Case] = &[
    both("key cert ed25519; client"),
    both(r"client ca $CA\\nsubjectAltName=DNS:client"),
    both("client ca extendedKeyUsage=anyExtendedKeyUsage"),
    both("other P-224; client other"),
    both("other rsa1024; client other"),
    both("root ours; cat ours.pem >> trust.pem; client ours $SAN -days 2000"),
    both("root old; root new; cat new.pem >> trust.pem; issue m new $CA; client m; issue new old $CA -days -1; cat m.pem new.pem >> cert.pem"),
    neither("client ca $SAN -set_serial -77", "negative serial", "client"),
    neither("issue m ca $CA -set_serial -77; client m; cat m.pem >> cert.pem", "CN=m has a negative serial", "client_below $CA"),
    neither("client ca $SAN -sha1", "signed with SHA-1", "client"),
    neither("client ca extendedKeyUsage=serverAuth", "client authentication", "client ca extendedKeyUsage=clientAuth"),
    neither(r"client_below $CA\\nextendedKeyUsage=serverAuth", "lacks clientAuth", "client_below $CA"),
    neither(r"client_below $CA\\nkeyUsage=digitalSignature", "lacks keyCertSign", r"client_below $CA\\nkeyUsage=keyCertSign"),
    neither("client_below basicConstraints=CA:FALSE", "without CA:TRUE", "client_below $CA"),
    neither(r"client_below $CA\\n1.2.3.4=critical,DER:05:00", "a private extension", "client_below $CA"),
    neither(r"client_below $CA\\nnameConstraints=permitted\;DNS:other.test", "(permitted: DNS:other.test) do not allow client", "client_below $CA"),
    neither("other dsa; client other", "is signed with DSA", "client"),
    neither("other P-256 keyUsage=keyCertSign; client other", "without CA:TRUE", "usual"),
    neither(r"other P-256 $CA\\n1.2.3.4=critical,DER:05:00; client other", "a private extension", "usual"),
    neither("other P-256 $CA,pathlen:0; issue m other $CA; client m; cat m.pem >> cert.pem", "pathlen", "client other"),
    both("root top; issue m top $CA -sha1; tee -a ca.pem < m.pem >> trust.pem; client m"),
    warned(r"other P-256 $CA\\n1.2.3.4=critical,DER:05:00", "CN=other marks a private extension", "usual"),
    warned("other P-256 keyUsage=keyCertSign", "CN=other is an issuer without CA:TRUE", "usual"),
    neither("issue a ca $CA,pathlen:0; issue b a $CA; client b; cat b.pem a.pem >> cert.pem", "pathlen", "client a; cat a.pem >> cert.pem"),
    neither("other secp256k1; client other", "secp256k1", "client"),
    only_go("client ca certificatePolicies=critical,1.2.3", "certificatePolicies as critical", "client ca certificatePolicies=1.2.3"),
    only_go("key cert rsa1024; client", "too weak (RSA 1024)", "key cert P-256; client"),
];

/// Raw values, empty names, and causes that none of the cases has.
const NEVER_SAID: [&str; 9] = [
    "Other(",
    "Context",
    "OID(",
    "()",
    "[]",
    "[ca_expires_first]",
    "strict DER",
    "trust settings",
    "SHA-3",
];

/// One set of files, and the port that serves them.
struct Trial {
    dir: tempfile::TempDir,
    port: u16,
    label: String,
    go_connects: Option<bool>,
    is_critical: bool,
    says: Option<&'static str>,
}

impl Trial {
    async fn new(script: String, go_connects: Option<bool>, says: Option<&'static str>) -> Self {
        let (dir, helpers) = (tempfile::tempdir().unwrap(), include_str!("against_go.sh"));
        let whole = format!("{helpers}\necho vault.test > name; : > listener; usual\n{script}");
        let made =
            Command::new("bash").args(["-c", &whole]).current_dir(&dir).output().await.unwrap();
        assert!(made.status.success(), "{script}: {made:?}");
        Self { dir, port: free_port(), label: script, go_connects, is_critical: false, says }
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.dir.path().join(name)).unwrap().trim().into()
    }

    async fn ask_go(&self) -> bool {
        let mut vault = Command::new(Release::Current.find("vault"));
        vault.arg("status").args([
            "-ca-cert=ca.pem",
            "-client-cert=cert.pem",
            "-client-key=cert.key",
        ]);
        vault.env_clear().env("HOME", self.dir.path()).env("VAULT_MAX_RETRIES", "0");
        vault
            .env("VAULT_ADDR", format!("https://127.0.0.1:{}", self.port))
            .env("VAULT_TLS_SERVER_NAME", self.read("name"));
        // That is its status for a sealed server.
        vault.current_dir(&self.dir).output().await.unwrap().status.code() == Some(2)
    }

    /// Whether it is critical, and the text.
    async fn check(&self, connects: bool) -> (bool, String) {
        let mut check =
            freshtls(&["check", "--cert", "cert.pem", "--key", "cert.key", "--ca", "ca.pem"]);
        if connects {
            check.arg(format!("--connect=https://127.0.0.1:{}#{}", self.port, self.read("name")));
        }
        let ended = check.current_dir(&self.dir).output().await.unwrap();
        assert_ne!(ended.status.code(), Some(3), "{ended:?}");
        (ended.status.code() == Some(2), String::from_utf8(ended.stdout).unwrap())
    }

    /// What is not as it should be.
    async fn judge(&self, is_ours: bool) -> Option<String> {
        if self.go_connects.is_some() && self.go_connects != Some(self.ask_go().await) {
            return Some(format!("{}\nGo has decided otherwise", self.label));
        }
        // A fault of our own certificate must show without a server too.
        for connects in [true, !is_ours] {
            let (is_critical, text) = self.check(connects).await;
            let is_false_alarm = self.says.is_none() && text.contains("which current Go");
            if NEVER_SAID.iter().any(|words| text.contains(words))
                || is_false_alarm
                || is_critical != self.is_critical
                || !text.contains(self.says.unwrap_or_default())
            {
                return Some(format!("{}\n{text}", self.label));
            }
        }
        None
    }
}

fn vault_config(trials: &[Trial]) -> String {
    let mut config = String::from("disable_mlock = true\nstorage \"inmem\" {}\n");
    for trial in trials {
        let [cert, key, ca] =
            ["s.pem", "s.key", "trust.pem"].map(|name| trial.dir.path().join(name));
        let (port, more) = (trial.port, trial.read("listener"));
        let _ = writeln!(
            config,
            "listener \"tcp\" {{\naddress = \"127.0.0.1:{port}\"\ntls_cert_file = {cert:?}\ntls_key_file = {key:?}\n\
             tls_client_ca_file = {ca:?}\ntls_require_and_verify_client_cert = true\n{more}\n}}"
        );
    }
    config
}

async fn serve(trials: &[Trial]) -> Process {
    let arguments = ["server", "-config=config.hcl"];
    let mut vault = Process::start(Release::Current, "vault", &arguments, |_| vault_config(trials));
    until("Vault listens", async || {
        vault.assert_running();
        vault.log().contains("Vault server started")
    })
    .await;
    vault
}

async fn compare(cases: &[Case], is_ours: bool) {
    let mut trials = Vec::new();
    for Case { make, go_connects, is_critical, refusal } in cases {
        let says = refusal.map(|(says, _)| says);
        let trial = Trial::new(make.to_string(), Some(*go_connects), says).await;
        trials.push(Trial { is_critical: *is_critical, ..trial });
        if let Some((_, mend)) = refusal {
            trials.push(Trial::new(format!("{make}\n{mend}"), None, None).await);
        }
    }
    let _vault = serve(&trials).await;
    let verdicts = stream::iter(&trials)
        .map(|trial| trial.judge(is_ours))
        .buffered(3)
        .collect::<Vec<_>>()
        .await;
    let wrong: Vec<_> = verdicts.into_iter().flatten().collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_servers_certificate_is_judged_as_go_judges_it_or_the_cause_is_named() {
    compare(THEIRS, false).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn what_go_refuses_of_ours_is_critical_and_what_it_takes_is_not() {
    compare(OURS, true).await;
}

/// A connection that ends within the last second shows it, however slow the others are.
#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn go_refuses_a_certificate_during_its_last_second() {
    let ca = Authority::new("brief");
    let trial = Trial::new(String::new(), None, None).await;
    let write = |name: &str, text: &str| std::fs::write(trial.dir.path().join(name), text).unwrap();
    write("trust.pem", ca.pem());
    let _vault = serve(std::slice::from_ref(&trial)).await;
    let present = |end: Timestamp| {
        let issued = ca.issue(Leaf::client().valid(Timestamp::from_unix(end.unix() - 60), end));
        write("cert.pem", issued.leaf_pem());
        write("cert.key", issued.key_pem());
    };
    present(Timestamp::from_unix(Timestamp::now().unix() + 50));
    assert!(trial.ask_go().await);
    until("Go is asked within the last second", async || {
        let end = Timestamp::now();
        present(end);
        assert!(!trial.ask_go().await);
        Timestamp::now() == end
    })
    .await;
}

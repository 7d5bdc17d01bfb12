//! A stand-in for Vault, with the cert login and a PKI mount `pki` that has one root.

use std::sync::{Arc, Mutex, MutexGuard};

use freshtls::Timestamp;
use freshtls::testing::{Answer, Authority, Seen, Speaks, StandIn};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SignatureAlgorithm,
};
use serde_json::{Value, json};
use x509_parser::pem::parse_x509_pem;
use x509_parser::prelude::{FromDer, X509CertificationRequest};

pub(super) struct Vault {
    pub(super) server: StandIn,
    /// The CA of its listener and its clients, which is not the mount's.
    pub(super) listener_ca: Authority,
    mount: Arc<Mount>,
}

/// How it behaves from now on.
#[derive(Default)]
pub(super) struct Behaviour {
    pub(super) is_sealed: bool,
    /// As before 1.11, it knows no issuers.
    pub(super) is_old: bool,
    /// The role has lost `server_flag`, so no client accepts a server that has its leaves.
    pub(super) is_role_harmful: bool,
    /// By how many seconds its clock is ahead of the host's.
    pub(super) clock_lead: i64,
    /// A load balancer in front of it answers 504 once it has signed.
    pub(super) loses_replies: bool,
    /// In seconds, for one leaf.
    pub(super) next_lifetime: Option<i64>,
}

/// A leaf and its key, in PEM.
pub(super) struct Pair {
    pub(super) cert: String,
    pub(super) key: String,
}

struct Mount {
    issuer: Issuer<'static, KeyPair>,
    root_pem: String,
    behaviour: Mutex<Behaviour>,
    signed: Mutex<Vec<String>>,
}

impl Vault {
    pub(super) async fn start() -> Self {
        let (listener_ca, mount) = (Authority::new("listener"), Arc::new(Mount::new()));
        let shared = mount.clone();
        let server = StandIn::builder(Speaks::Http1, &listener_ca)
            .handler(move |seen| std::future::ready(shared.answer(&seen)))
            .start()
            .await;
        Self { server, listener_ca, mount }
    }

    pub(super) fn behaviour(&self) -> MutexGuard<'_, Behaviour> {
        self.mount.behaviour.lock().unwrap()
    }

    pub(super) fn root_pem(&self) -> &str {
        &self.mount.root_pem
    }

    /// The serials that it has signed on request, oldest first.
    pub(super) fn signed(&self) -> Vec<String> {
        self.mount.signed.lock().unwrap().clone()
    }

    pub(super) fn last_signed(&self) -> String {
        self.signed().pop().unwrap()
    }

    /// A leaf for `localhost` and `127.0.0.1` that lasts an hour and is `age` seconds old, as
    /// another tool would have fetched it.
    pub(super) fn pair(&self, age: i64) -> Pair {
        let names = vec!["localhost".into(), "127.0.0.1".into()];
        let mut params = params("localhost", names, -age, 3600 - age);
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ClientAuth, ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let cert = params.signed_by(&key, &self.mount.issuer).unwrap().pem();
        Pair { cert, key: key.serialize_pem() }
    }
}

impl Mount {
    fn new() -> Self {
        let mut params = params("mount", Vec::new(), -86_400, 86_400);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        Self {
            root_pem: params.self_signed(&key).unwrap().pem(),
            issuer: Issuer::new(params, key),
            behaviour: Mutex::default(),
            signed: Mutex::default(),
        }
    }

    fn answer(&self, seen: &Seen) -> Answer {
        let mut behaviour = self.behaviour.lock().unwrap();
        let refuse =
            |status, why: &str| Answer::error(status, &json!({"errors": [why]}).to_string());
        let data = |data: Value| Answer::json(json!({"data": data}));
        let has_token = seen.headers.get("x-vault-token").is_some_and(|token| token == TOKEN);
        let path = seen.target.split('?').next().unwrap();
        let segments: Vec<_> = path.trim_start_matches("/v1/").split('/').collect();
        match segments[..] {
            _ if behaviour.is_sealed => refuse(503, "Vault is sealed"),
            ["auth", "cert", "login"] => {
                Answer::json(json!({"auth": {"client_token": TOKEN, "lease_duration": 86_400}}))
            }
            ["pki", "issuers" | "issuer", ..] if behaviour.is_old && !has_token => {
                refuse(400, "missing client token")
            }
            ["pki", "issuers" | "issuer", ..] if behaviour.is_old => {
                refuse(404, "unsupported path")
            }
            ["pki", "issuers"] => {
                data(json!({"keys": ["first"], "key_info": {"first": {"key_id": "key"}}}))
            }
            ["pki", "issuer", "first" | "default", "json"] => {
                data(json!({"certificate": self.root_pem, "ca_chain": [self.root_pem]}))
            }
            ["pki", "cert", _] => data(json!({"revocation_time": 0})),
            _ if !has_token => refuse(403, "permission denied"),
            ["pki", "roles", "web"] => {
                data(json!({"issuer_ref": "default", "key_type": "ec", "key_bits": 256}))
            }
            ["pki", "sign", "web"] => {
                let leaf = self.sign(&serde_json::from_slice(&seen.body).unwrap(), &mut behaviour);
                if behaviour.loses_replies {
                    return Answer::error(504, "upstream timed out");
                }
                data(json!({"certificate": leaf, "issuing_ca": self.root_pem}))
            }
            _ => refuse(404, "unsupported path"),
        }
    }

    fn sign(&self, request: &Value, behaviour: &mut Behaviour) -> String {
        let field = |name: &str| request[name].as_str().unwrap_or_default();
        let mut names = Vec::new();
        for list in ["common_name", "alt_names", "ip_sans"] {
            names.extend(field(list).split(',').filter(|name| !name.is_empty()).map(String::from));
        }
        let asked = field("ttl").trim_end_matches('s').parse().ok();
        let lifetime = behaviour.next_lifetime.take().or(asked).unwrap_or(3600);
        let mut params = params(
            field("common_name"),
            names,
            behaviour.clock_lead - 30,
            behaviour.clock_lead + lifetime,
        );
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if !behaviour.is_role_harmful {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        let leaf = params.signed_by(&RequestedKey::of(field("csr")), &self.issuer).unwrap().pem();
        self.signed.lock().unwrap().push(serial_of(&leaf).unwrap());
        leaf
    }
}

/// The P-256 key of a signing request.
struct RequestedKey(Vec<u8>);

impl RequestedKey {
    fn of(csr: &str) -> Self {
        let (_, pem) = parse_x509_pem(csr.as_bytes()).unwrap();
        let (_, request) = X509CertificationRequest::from_der(&pem.contents).unwrap();
        request.verify_signature().unwrap();
        Self(request.certification_request_info.subject_pki.subject_public_key.data.to_vec())
    }
}

impl PublicKeyData for RequestedKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

/// That of the first certificate, if it is whole.
pub(super) fn serial_of(pem: &str) -> Option<String> {
    let (_, pem) = parse_x509_pem(pem.as_bytes()).ok()?;
    Some(pem.parse_x509().ok()?.raw_serial_as_string())
}

/// The times are in seconds from now.
fn params(common_name: &str, names: Vec<String>, begins: i64, ends: i64) -> CertificateParams {
    let now = time::OffsetDateTime::from_unix_timestamp(Timestamp::now().unix()).unwrap();
    let mut params = CertificateParams::new(names).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.serial_number = Some(fastrand::u64(1 << 60..1 << 63).into());
    params.not_before = now + time::Duration::seconds(begins);
    params.not_after = now + time::Duration::seconds(ends);
    params
}

const TOKEN: &str = "s.stand-in";

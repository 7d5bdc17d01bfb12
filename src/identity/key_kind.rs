//! What kind of key a certificate has.

use x509_parser::oid_registry as oids;
use x509_parser::prelude::SubjectPublicKeyInfo;
use x509_parser::public_key::PublicKey;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum KeyKind {
    /// With its bits.
    Rsa(u32),
    /// With the bits of a NIST curve.
    Ecdsa(u32),
    EcdsaOnOtherCurve {
        is_weak: bool,
    },
    Ed25519,
    Other,
}

impl KeyKind {
    /// The kind, and its description.
    pub(super) fn of(key: &SubjectPublicKeyInfo<'_>) -> (Self, String) {
        let algorithm = &key.algorithm.algorithm;
        let curve = key.algorithm.parameters.as_ref().and_then(|it| it.as_oid().ok());
        let nist = |bits| (Self::Ecdsa(bits), format!("ECDSA P-{bits}"));
        let other = |name: &str| (Self::Other, name.into());
        match (key.parsed(), curve) {
            (Ok(PublicKey::RSA(rsa)), _) => {
                let mut digits = rsa.modulus.iter().skip_while(|byte| **byte == 0);
                let bits = digits.next().map_or(0, |first| 8 - first.leading_zeros())
                    + digits.count() as u32 * 8;
                (Self::Rsa(bits), format!("RSA {bits}"))
            }
            (_, Some(curve)) if curve == oids::OID_EC_P256 => nist(256),
            (_, Some(curve)) if curve == oids::OID_NIST_EC_P384 => nist(384),
            (_, Some(curve)) if curve == oids::OID_NIST_EC_P521 => nist(521),
            (Ok(PublicKey::EC(point)), Some(curve)) => {
                let name = match curve.to_id_string().as_str() {
                    "1.2.840.10045.3.1.1" => return nist(192),
                    "1.3.132.0.33" => return nist(224),
                    "1.3.132.0.10" => "secp256k1".into(),
                    other if other.starts_with("1.3.36.3.3.2.8.") => "on a Brainpool curve".into(),
                    _ => format!("on an unusual {}-bit curve", point.key_size()),
                };
                (
                    Self::EcdsaOnOtherCurve { is_weak: point.key_size() < 256 },
                    format!("ECDSA {name}"),
                )
            }
            (Ok(PublicKey::EC(_)), None) => {
                let name = "ECDSA with explicit curve parameters";
                (Self::EcdsaOnOtherCurve { is_weak: false }, name.into())
            }
            _ if *algorithm == oids::OID_SIG_ED25519 => (Self::Ed25519, "Ed25519".into()),
            _ if *algorithm == oids::OID_SIG_ED448 => other("Ed448"),
            _ if *algorithm == oids::OID_KEY_TYPE_DSA => other("DSA"),
            _ if *algorithm == oids::OID_PKCS1_RSASSAPSS => other("RSA-PSS"),
            _ => other("an unknown kind of key"),
        }
    }

    pub(super) fn is_weak(self) -> bool {
        match self {
            Self::Rsa(bits) => bits < 2048,
            Self::Ecdsa(bits) => bits < 256,
            Self::EcdsaOnOtherCurve { is_weak } => is_weak,
            Self::Ed25519 | Self::Other => false,
        }
    }

    /// Whether rustls can check its signatures.
    pub(super) fn is_usual(self) -> bool {
        matches!(self, Self::Rsa(2048..=8192) | Self::Ecdsa(256 | 384) | Self::Ed25519)
            || (self == Self::Ecdsa(521) && cfg!(feature = "aws-lc-rs"))
    }
}

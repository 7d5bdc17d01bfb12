//! Ordinary changes of the role and of its issuer.

use serde_json::json;

use super::rig::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn an_issuer_that_has_less_than_a_lifetime_left_signs_for_what_it_has() {
    let rig = Rig::new().await;
    let root =
        json!({"common_name": "short", "issuer_name": "short", "key_type": "ec", "ttl": "5m"});
    let made = rig.vault.post("pki/root/generate/internal", root).await;
    rig.vault.post("pki/config/issuers", json!({"default": "short"})).await;
    for ttl in ["", "--ttl 1h"] {
        let phrases = ["wrote serial", "the CA CN=short expires at"];
        rig.once(&format!("{WEB} --force {ttl}"), 0, &phrases).await;
        assert_eq!(rig.leaf("out").await.not_after().unix(), made["data"]["expiration"]);
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_leaf_gains_the_usage_that_the_role_gains() {
    let rig = Rig::new().await;
    for flag in ["client_flag", "server_flag"] {
        rig.set_role(json!({flag: false})).await;
        rig.once(&format!("{WEB} --force"), 0, &[]).await;
        rig.set_role(json!({})).await;
        rig.once(WEB, 0, &["the role now gives a usage", "wrote serial"]).await;
        assert!(!rig.once(WEB, 0, &[]).await.contains("wrote serial"));
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_type_of_key_stays_while_the_role_allows_it_and_never_becomes_ed25519_unasked() {
    let rig = Rig::new().await;
    for (key_type, flags, code, wanted) in [
        ("any", "--key-type rsa2048", 0, "RSA 2048"),
        ("any", "--force", 0, "RSA 2048"),
        ("ec", "", 0, "ECDSA P-256"),
        ("ed25519", "", 1, "ECDSA P-256"),
        ("ed25519", "--key-type ed25519", 0, "Ed25519"),
        ("ed25519", "--force", 0, "Ed25519"),
    ] {
        let role = json!({"allow_any_name": true, "ttl": "10m", "key_type": key_type});
        rig.vault.post("pki/roles/ec", role).await;
        rig.once(&format!("{WEB} {flags}"), code, &[]).await;
        assert_eq!(rig.leaf("out").await.key_type(), wanted);
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn an_email_address_and_a_name_with_other_letters_get_their_own_forms() {
    let rig = Rig::new().await;
    for use_csr_sans in [true, false] {
        rig.set_role(json!({"use_csr_sans": use_csr_sans})).await;
        let flags =
            "--vault-pki pki/ec --common-name bücher.test --alt-name ops@corp.test --out out";
        rig.once(&format!("{flags} --force"), 0, &["wrote serial"]).await;
        assert!(rig.leaf("out").await.dns_names().iter().all(|name| !name.contains('@')));
        assert!(!rig.once(flags, 0, &[]).await.contains("wrote serial"));
    }
    rig.once(&format!("{WEB} --alt-name bücher.test"), 2, &["punycode"]).await;
}

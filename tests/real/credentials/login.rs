//! Vault's certificate login, and the Consul tokens that it leases.

use super::*;

/// Waits for the token's successor, and says how often it was renewed before that.
async fn renewals_until_replaced(token: &Token) -> u64 {
    let (first, before) = (secret_of(token), token.health().changes());
    let start = std::time::Instant::now();
    until("it is replaced", async || secret_of(token) != first).await;
    // Due after 11 s. Vault is lax about the very end, so a live token alone proves little.
    assert!(start.elapsed().as_secs() < 16, "it was kept until its maximum TTL of 17 s");
    token.health().changes() - before - 1
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_login_is_renewed_and_made_again_at_its_maximum_ttl() {
    let pki = Pki::new();
    let server = VaultServer::start(&pki).await;
    allow_login(&server, &pki.roots(), 8, 17).await;
    let login = server.admin.cert_login().role("agent").start().await.unwrap();
    let first_end = login.health().expires_at().unwrap();
    let first = secret_of(&login);
    assert!((1..=2).contains(&renewals_until_replaced(&login).await));
    assert!(is_live(&server, &first).await, "it was replaced too late");
    assert!(is_live(&server, &secret_of(&login)).await);
    assert!(login.health().expires_at().unwrap() > first_end);
    assert_eq!(login.health().failures(), 0);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_rotation_or_a_revocation_brings_a_new_login_and_a_new_lease() {
    let pki = Pki::new();
    let (server, consul) = tokio::join!(VaultServer::start(&pki), ConsulAgent::start(&pki));
    allow_login(&server, &pki.roots(), 600, 600).await;
    mount_consul(&server, &consul, 600, 600).await;
    let files = pki.identity("agent");
    let vault = server.client(&files.keys().await).build().unwrap();
    let login = vault.cert_login().start().await.unwrap();
    let vault = vault.with_token(login.clone());
    let lease = vault.lease_token("consul/creds/web", "token").await.unwrap();
    let (old_login, old_lease) = (secret_of(&login), secret_of(&lease));

    pki.renew(&files);
    until("the lease has moved", async || secret_of(&lease) != old_lease).await;
    assert_ne!(secret_of(&login), old_login);
    assert!(is_live(&server, &old_login).await && look_up(&consul, &old_lease).await.is_some());

    // Nothing tells us of this but Consul's refusal.
    let doomed = secret_of(&lease);
    server.post("auth/token/revoke", json!({"token": secret_of(&login)})).await;
    until("the lease dies with it", async || look_up(&consul, &doomed).await.is_none()).await;
    consul.admin.with_token(lease).get::<Value>("acl/token/self").await.unwrap();
    assert!(is_live(&server, &secret_of(&login)).await);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_lease_is_renewed_and_replaced_at_its_maximum_ttl() {
    let pki = Pki::new();
    let (server, consul) = tokio::join!(VaultServer::start(&pki), ConsulAgent::start(&pki));
    mount_consul(&server, &consul, 8, 17).await;
    let lease = server.admin.lease_token("consul/creds/web", "token").await.unwrap();
    let first = secret_of(&lease);
    assert!((1..=2).contains(&renewals_until_replaced(&lease).await));
    assert!(look_up(&consul, &first).await.is_some(), "it was replaced too late");
    assert!(look_up(&consul, &secret_of(&lease)).await.is_some());
    assert_eq!(lease.health().failures(), 0);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_consul_that_refuses_every_lease_does_not_flood_vault() {
    let pki = Pki::new();
    let (server, issuer, stranger) =
        tokio::join!(VaultServer::start(&pki), ConsulAgent::start(&pki), ConsulAgent::start(&pki));
    mount_consul(&server, &issuer, 600, 600).await;
    let lease = server.admin.lease_token("consul/creds/web", "token").await.unwrap();
    let (client, began) = (stranger.admin.with_token(lease), std::time::Instant::now());
    for _ in 0..60 {
        fails_with(ErrorKind::TokenDead, client.get::<Value>("acl/token/self").await);
    }
    // The pauses double from 200 ms, so a slow machine earns only a few more.
    let allowed = 4 + (began.elapsed().as_millis() / 200 + 1).ilog2() as usize;
    let leases = server.admin.list("sys/leases/lookup/consul/creds/web").await.unwrap();
    assert!((2..=allowed).contains(&leases.len()), "{} in {:?}", leases.len(), began.elapsed());
}

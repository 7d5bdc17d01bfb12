//! Programs spawn our futures, so each must be `Send`. A closure held across a wait can break that.

use freshtls::check::Check;
use freshtls::config::Settings;
use freshtls::proxy::{Admin, Proxy, Route};
use freshtls::{Consul, Credentials, Error, Keyloader, Nomad, Token, Vault};
use serde_json::Value;
use tokio::spawn;

use crate::server::Wire;
use crate::support::{World, soon};

#[tokio::test]
async fn a_check_runs_in_a_task_of_its_own() {
    let world = World::new(Wire::Http1).await;
    let report = soon(spawn(Check::new(world.dir.files()).run())).await.unwrap().unwrap();
    assert_eq!(report.certificates[0].1.serial(), world.first);
}

#[expect(dead_code, reason = "that it compiles is the test")]
fn clients(consul: Consul, vault: Vault, nomad: Nomad) {
    spawn(async move {
        let web = consul.connect_identity("web").start().await?;
        web.authorize(web.keyloader().current().leaf().unwrap()).await?;
        consul.connect_instances("db").await?;
        consul.keep_file_registered("web.hcl").start().await?.deregister().await?;
        vault.approle_login("role-id", "secret-id").start().await?;
        vault.keep_token_renewed().await?;
        vault.lease::<Value>("database/creds/app").await?.changed().await;
        let limit = std::time::Duration::ZERO;
        freshtls::wait_for_server(limit, || vault.lease_token("nomad/creds/app", "secret_id"))
            .await?;
        vault.kv("secret").watch::<Value>("db", limit).recv().await?;
        vault.log_out().await?;
        nomad.delete_variable_cas("path", 1).await
    });
}

#[expect(dead_code, reason = "that it compiles is the test")]
fn sources(settings: Settings, route: Route) {
    spawn(async move {
        let (keys, sender) = Keyloader::pushed("web", Credentials::new()).await?;
        sender.set(Credentials::new()).await?;
        keys.reload().await?;
        Token::pushed("acl", "secret")?.1.refused().await;
        settings.token_file("token").await?;
        Proxy::bind([route]).await?;
        Admin::bind("127.0.0.1:0").await?.serve().await;
        Ok::<_, Error>(())
    });
}

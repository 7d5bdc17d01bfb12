//! A secret that is given in the wrong place is repeated nowhere.

use std::fmt::Debug;

use freshtls::config::ClientSettings;
use freshtls::http::Client;
use freshtls::proxy::{Proxy, Route};
use freshtls::{Consul, Files, Keyloader, Nomad, Token, Vault};

use crate::server::Wire;
use crate::support::{Logs, World};

const VAULT_TOKEN: &str = "hvs.CAESIJq3vZ8kLmN0pQrStUvWxYz0123456789AbCdEf";

/// Forms of a secret, each with a part of it that must not show.
fn secrets(world: &World) -> Vec<(String, String)> {
    let key = world.issue().key_pem().to_owned();
    let data: Vec<_> = key.lines().filter(|line| !line.starts_with("-----")).collect();
    let part = data[1][..20].to_owned();
    vec![
        (key.clone(), part.clone()),
        (key.replace('\n', " "), part.clone()),
        (key.replace('\n', "\\n"), part.clone()),
        // With a slash early on, it reads as a host and a path.
        (format!("{}/{}", &data[0][..50], data[1..].concat()), part.clone()),
        (data.concat(), part),
        (VAULT_TOKEN.into(), VAULT_TOKEN[10..30].into()),
    ]
}

#[track_caller]
fn assert_hides(shown: &impl Debug, part: &str) {
    let text = format!("{shown:?} {shown:#?}");
    assert!(!text.to_lowercase().contains(&part.to_lowercase()), "{text}");
}

#[tokio::test]
async fn no_secrets_out_when_one_is_given_for_a_path() {
    let (logs, world) = (Logs::capture(), World::new(Wire::Http1).await);
    let (cert, key, ca) = (world.dir.cert(), world.dir.key(), world.dir.ca());
    for (secret, part) in secrets(&world) {
        for files in [
            Files::new(&secret, &key, &ca),
            Files::new(&cert, &secret, &ca),
            Files::new(&cert, &key, &secret),
            world.dir.files().crl(&secret),
            world.dir.files().key_password_file(&secret),
        ] {
            let builder = Keyloader::builder(files);
            assert_hides(&builder, &part);
            let error = builder.start().await.unwrap_err();
            assert_hides(&(error.to_string(), error), &part);
        }
        let error = Token::from_file(&secret).await.unwrap_err();
        assert_hides(&(error.to_string(), error), &part);
        let mut settings = ClientSettings::default();
        (settings.key, settings.server_name) = (Some(secret.clone().into()), Some(secret));
        assert_hides(&settings, &part);
        assert_hides(&logs.text(), &part);
    }
}

#[tokio::test]
async fn no_secrets_out_when_a_token_or_a_password_is_given_for_its_file() {
    let world = World::new(Wire::Http1).await;
    let consul_token = "8f3c0a52-1d0e-4f6b-9a57-3c2f1b7d9e10";
    let error = Token::from_file(consul_token).await.unwrap_err();
    assert_hides(&(error.to_string(), error), consul_token);
    let builder = Keyloader::builder(world.dir.files().key_password_file("hunter2"));
    assert_hides(&builder, "hunter2");
    let error = builder.start().await.unwrap_err();
    assert_hides(&(error.to_string(), error), "hunter2");
}

#[tokio::test]
async fn no_secrets_out_when_one_is_given_for_an_address_or_a_name() {
    let world = World::new(Wire::Http1).await;
    let (keys, url) = (&world.keys, world.url());
    for (secret, part) in secrets(&world) {
        for consul in
            [Consul::builder(keys, &secret), Consul::builder(keys, &url).server_name(&secret)]
        {
            assert_hides(&consul, &part);
            assert_hides(&consul.build().unwrap_err(), &part);
        }
        assert_hides(&Vault::builder(keys, &url).server_name(&secret), &part);
        assert_hides(&Client::builder(keys, &url).server_name(&secret), &part);
        let nomad = Nomad::builder(keys).address(&secret);
        assert_hides(&nomad, &part);
        assert_hides(&nomad.build().unwrap_err(), &part);
        let route = Route::new("a", keys, "127.0.0.1:0", &url).server_name(&secret);
        assert_hides(&route, &part);
        assert_hides(&Proxy::bind([route]).await.unwrap_err(), &part);
    }
}

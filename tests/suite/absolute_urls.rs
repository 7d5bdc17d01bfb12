//! A request that names its server goes there, or nowhere.

use freshtls::http::{Client, Method, Request};
use freshtls::testing::{Answer, Authority, Leaf, Speaks, StandIn};
use freshtls::{ErrorKind, Options, Vault};

use crate::ends::End;
use crate::support::*;

fn request(method: Method, url: &str) -> Request<String> {
    Request::builder().method(method).uri(url).body(String::new()).unwrap()
}

#[tokio::test]
async fn an_absolute_url_goes_to_its_server_as_it_is_written() {
    let ca = Authority::new("root");
    let first = StandIn::builder(Speaks::Http2, &ca).start().await;
    let second = StandIn::builder(Speaks::Http1, &ca).start().await;
    let end = End::new(&ca, Leaf::client()).await;
    let client = Client::builder(&end.keys, first.url()).address(second.url() + "/vault");
    let url = second.url() + "/vault/v1/sys/unseal";
    soon(client.build().unwrap().send(request(Method::POST, &url))).await.unwrap();
    assert_eq!(second.seen()[0].target, "/vault/v1/sys/unseal");
    assert_eq!(first.accepted_connections(), 0);
}

#[tokio::test]
async fn an_absolute_url_does_not_fail_over() {
    let ca = Authority::new("root");
    let well = StandIn::builder(Speaks::Http2, &ca).start().await;
    let sealed = StandIn::builder(Speaks::Http2, &ca).handler(async |_| Answer::error(503, ""));
    let (sealed, closed) = (sealed.start().await, closed_port());
    let down = format!("https://{}", closed.local_addr().unwrap());
    let end = End::new(&ca, Leaf::client()).await;
    let client = Client::builder(&end.keys, sealed.url()).address(&down).address(well.url());
    let client = client.options(Options::new().retry_window(ms(50))).build().unwrap();

    let reply = soon(client.send(request(Method::GET, &sealed.url()))).await.unwrap();
    assert_eq!(reply.status(), 503);
    let error = soon(client.send(request(Method::POST, &down))).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    assert_eq!(well.accepted_connections(), 0);
}

#[tokio::test]
async fn a_client_that_takes_paths_refuses_a_url() {
    let ca = Authority::new("root");
    let first = StandIn::builder(Speaks::Http2, &ca).start().await;
    let end = End::new(&ca, Leaf::client()).await;
    let vault = Vault::builder(&end.keys, first.url()).build().unwrap();
    let unseal = vault.request(Method::POST, "https://second.test:8200/v1/sys/unseal");
    assert_eq!(soon(unseal.send()).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(first.accepted_connections(), 0);
}

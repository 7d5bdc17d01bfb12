use std::sync::Arc;

use freshtls::testing::{Authority, Leaf, Speaks, StandIn};
use freshtls::tls::live_config;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::ends::End;
use crate::support::*;

#[tokio::test]
async fn one_config_follows_the_certificate_and_the_ca_and_never_resumes() {
    let ca = Authority::new("root");
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let end = End::new(&ca, Leaf::client()).await;
    let config = Arc::new(live_config(&end.keys, None).unwrap());
    let connector = tokio_rustls::TlsConnector::from(config);
    let call = async |name: &'static str| {
        let tcp = TcpStream::connect(server.address()).await?;
        let mut tls = connector.connect(name.try_into().unwrap(), tcp).await?;
        tls.write_all(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n").await?;
        tls.read_u8().await?;
        let seen = server.seen().pop().unwrap();
        std::io::Result::Ok((seen.serial, seen.resumed))
    };
    assert_eq!(soon(call("localhost")).await.unwrap(), (end.first.serial().into(), false));
    let next = end.rotate().await;
    assert_eq!(soon(call("localhost")).await.unwrap(), (next, false));

    let error = soon(call("another.name")).await.unwrap_err();
    assert!(error.to_string().contains("not valid for name"), "{error}");
    end.trust(&[&Authority::new("stranger")]).await;
    let error = soon(call("localhost")).await.unwrap_err();
    assert!(error.to_string().contains("UnknownIssuer"), "{error}");
}

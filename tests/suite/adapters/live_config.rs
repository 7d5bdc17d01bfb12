use std::sync::Arc;

use freshtls::testing::{Authority, Leaf, Speaks, StandIn};
use freshtls::tls::{Connector, Peers, live_config, live_server_config};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::ends::{End, from_now};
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

#[tokio::test]
async fn one_server_config_follows_the_certificate_and_judges_each_client_anew() {
    let ca = Authority::new("root");
    let server = End::with_crl(&ca, Leaf::server()).await;
    let (web, other) =
        (End::new(&ca, Leaf::new("web")).await, End::new(&ca, Leaf::new("other")).await);
    let config = live_server_config(&server.keys, Peers::named(["web"])).unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    // The serial that the client saw, if the server let it in.
    let shown_to = async |client: &End| {
        let ((near, far), connector) = (tokio::io::duplex(1 << 16), Connector::new(&client.keys));
        let both =
            async { tokio::join!(acceptor.accept(far), connector.connect("localhost", near)) };
        let (theirs, ours) = soon(both).await;
        theirs.ok().map(|_| ours.unwrap().peer().unwrap().serial().to_owned())
    };
    assert_eq!(shown_to(&web).await.unwrap(), server.first.serial());
    assert_eq!(shown_to(&other).await, None);
    let next = server.rotate().await;
    assert_eq!(shown_to(&web).await.unwrap(), next);
    server.set_crl(&ca.crl(&[&web.first], from_now(3600))).await;
    assert_eq!(shown_to(&web).await, None);

    let error = live_server_config(&freshtls::Keyloader::without_tls(), Peers::any()).unwrap_err();
    assert!(error.to_string().contains("needs a certificate"), "{error}");
}

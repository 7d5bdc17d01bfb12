//! Errors that tell what happened, and limits on what a server or a user can cause.

use freshtls::testing::{Authority, Leaf};
use freshtls::{Consul, ErrorKind, Fault, Files, HandshakeResult, Keyloader, Options, Vault};

use crate::server::{Reply, Wire};
use crate::support::{Caller, World, metric, on_every_wire, secs, serving, soon};

on_every_wire!(
    a_refusal_after_the_handshake_names_our_serial,
    a_server_that_wants_a_certificate_refuses_a_trust_only_identity,
    a_server_of_another_ca_is_untrusted,
    a_server_of_another_name_is_untrusted_and_its_names_are_told,
    a_silent_or_stalled_reply_times_out,
    an_endless_reply_is_too_large,
    a_deeply_nested_reply_is_too_large,
);

async fn a_refusal_after_the_handshake_names_our_serial(wire: Wire) {
    let world = World::new(wire).await;
    world.server.reconfigure(serving(&world.ca, Leaf::server(), &[&Authority::new("stranger")]));
    // The alert races with our first write, so one try proves little.
    for _ in 0..10 {
        for error in [world.caller().read().await, world.caller().write().await] {
            let error = error.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::CertificateRefused, "{error}");
            assert!(error.to_string().contains(&world.first), "{error}");
            assert!(!error.may_have_been_processed());
        }
    }
    assert_eq!(metric(&world.keys, "handshakes_total", "refused"), 20);
    assert_eq!(metric(&world.keys, "handshakes_total", "ok"), 0);
    assert!(world.server.seen().is_empty());
}

async fn a_server_that_wants_a_certificate_refuses_a_trust_only_identity(wire: Wire) {
    let world = World::new(wire).await;
    let keys = Keyloader::builder(Files::trust_only(world.dir.ca())).start().await.unwrap();
    let caller = Caller::new(wire, &keys, &[world.server.address], Options::new());
    let error = caller.read().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::CertificateRefused, "{error}");
    assert!(error.to_string().contains("no client certificate"), "{error}");

    world.server.reconfigure(serving(&world.ca, Leaf::server(), &[]));
    caller.read().await.unwrap();
    assert_eq!(world.server.last().chain_length, 0);
}

async fn a_server_of_another_ca_is_untrusted(wire: Wire) {
    let world = World::new(wire).await;
    world.server.reconfigure(serving(&Authority::new("stranger"), Leaf::server(), &[&world.ca]));
    let error = world.caller().read().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ServerUntrusted, "{error}");
    let finding = error.finding().unwrap();
    assert_eq!((finding.fault(), finding.path()), (Fault::UnknownIssuer, Some(&*world.dir.ca())));
    assert_eq!(world.keys.status().handshakes(HandshakeResult::Untrusted), 1);
    assert!(world.server.seen().is_empty());
}

async fn a_server_of_another_name_is_untrusted_and_its_names_are_told(wire: Wire) {
    let world = World::new(wire).await;
    world.server.reconfigure(serving(&world.ca, Leaf::new("other.example"), &[&world.ca]));
    let error = world.caller().read().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ServerUntrusted, "{error}");
    assert_eq!(error.finding().unwrap().fault(), Fault::NameMismatch);
    assert!(error.to_string().contains("other.example"), "{error}");
}

async fn a_silent_or_stalled_reply_times_out(wire: Wire) {
    let world = World::new(wire).await;
    world.server.script([Reply::Hold, Reply::Stream]);
    let caller = world.caller_with(Options::new().timeout(secs(1)));
    let (one, other) = tokio::join!(caller.read(), caller.read());
    assert_eq!([one.unwrap_err().kind(), other.unwrap_err().kind()], [ErrorKind::TimedOut; 2]);
}

async fn too_large(wire: Wire, reply: Reply) {
    let world = World::new(wire).await;
    world.server.script([reply]);
    let caller = world.caller_with(Options::new().max_reply_bytes(256 << 10));
    let error = match &caller {
        Caller::Http(consul) => soon(consul.get::<serde_json::Value>("kv/a")).await,
        Caller::Rpc(nomad) => soon(nomad.call_json("Job.GetJob", &())).await,
    };
    assert_eq!(error.unwrap_err().kind(), ErrorKind::ReplyTooLarge);
    assert_eq!(caller.read().await.unwrap(), world.first, "the next call is unharmed");
    assert_eq!(world.server.seen().len(), 2);
}

async fn an_endless_reply_is_too_large(wire: Wire) {
    too_large(wire, Reply::Endless).await;
}

async fn a_deeply_nested_reply_is_too_large(wire: Wire) {
    too_large(wire, Reply::Deep).await;
}

#[tokio::test]
async fn keys_and_paths_are_escaped_and_cannot_leave_their_endpoint() {
    let world = World::new(Wire::Http1).await;
    let consul = Consul::builder(&world.keys, world.url()).build().unwrap();
    let vault = Vault::builder(&world.keys, world.url()).build().unwrap();
    let (odd, escaped) = ("a b/c?recurse#%2f\r\né", "a%20b/c%3Frecurse%23%252f%0D%0A%C3%A9");
    world.server.script(vec![Reply::Error(200, None, "true".into()); 2]);
    consul.in_datacenter("x&token=y").kv_delete(odd).await.unwrap();
    assert_eq!(world.server.last().target, format!("/v1/kv/{escaped}?dc=x%26token%3Dy"));
    vault.delete(odd).await.unwrap();
    assert_eq!(world.server.last().target, format!("/v1/{escaped}"));

    for name in ["../acl/tokens", "a/./b", "a//b", "", "/"] {
        assert_eq!(consul.kv_delete(name).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(vault.delete(name).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(world.server.seen().len(), 2);
}

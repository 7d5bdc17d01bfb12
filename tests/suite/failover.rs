//! Moving on to another server, and what may be sent twice.

use std::time::Instant;

use freshtls::http::Method;
use freshtls::{ErrorKind, Options, Token, Vault};
use tokio::net::TcpListener;

use crate::server::{Reply, Wire};
use crate::support::{Caller, World, closed_port, ms, on_every_wire, secs, soon};

on_every_wire!(
    a_write_moves_on_from_a_closed_port_within_one_call,
    a_write_moves_on_from_a_server_that_never_shakes_hands,
    a_read_moves_on_from_a_server_that_never_replies,
    a_write_whose_connection_dies_is_not_repeated,
    a_write_that_times_out_is_not_repeated,
    a_read_whose_connection_dies_is_repeated,
    a_write_waits_out_an_election,
    a_lasting_election_ends_as_leaderless,
    a_closed_port_is_unreachable,
);

async fn a_write_moves_on_from_a_closed_port_within_one_call(wire: Wire) {
    let (world, closed) = (World::new(wire).await, closed_port());
    let addresses = [closed.local_addr().unwrap(), world.server.address];
    let options = Options::new().retry_window(secs(0));
    Caller::new(wire, &world.keys, &addresses, options).write().await.unwrap();
    assert_eq!(world.server.seen().len(), 1);
}

async fn a_write_moves_on_from_a_server_that_never_shakes_hands(wire: Wire) {
    let world = World::new(wire).await;
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let addresses = [silent.local_addr().unwrap(), world.server.address];
    let options = Options::new().timeout(secs(4)).retry_window(secs(0));
    Caller::new(wire, &world.keys, &addresses, options).write().await.unwrap();
    assert_eq!(world.server.seen().len(), 1);
}

async fn a_read_moves_on_from_a_server_that_never_replies(wire: Wire) {
    let world = World::new(wire).await;
    let second = world.another_server("127.0.0.1:0").await;
    world.server.script([Reply::Hold]);
    let addresses = [world.server.address, second.address];
    let caller = Caller::new(wire, &world.keys, &addresses, Options::new().timeout(secs(4)));
    caller.read().await.unwrap();
    caller.read().await.unwrap();
    assert_eq!((world.server.seen().len(), second.seen().len()), (1, 2));
}

async fn a_write_whose_connection_dies_is_not_repeated(wire: Wire) {
    let world = World::new(wire).await;
    let second = world.another_server("127.0.0.1:0").await;
    let addresses = [world.server.address, second.address];
    let caller = Caller::new(wire, &world.keys, &addresses, Options::new());
    // A new connection that dies moves later calls on. One from the pool may merely be stale.
    world.server.script([Reply::Die]);
    second.script([Reply::Serial, Reply::Die]);
    let first = caller.write().await.unwrap_err();
    caller.read().await.unwrap();
    for error in [first, caller.write().await.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::ConnectionLost, "{error}");
        assert!(error.may_have_been_processed());
    }
    caller.read().await.unwrap();
    assert_eq!((world.server.seen().len(), second.seen().len()), (1, 3));
}

async fn a_write_that_times_out_is_not_repeated(wire: Wire) {
    let world = World::new(wire).await;
    let second = world.another_server("127.0.0.1:0").await;
    world.server.script([Reply::Hold]);
    let addresses = [world.server.address, second.address];
    let caller = Caller::new(wire, &world.keys, &addresses, Options::new().timeout(secs(2)));
    let error = caller.write().await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_been_processed()), (ErrorKind::TimedOut, true));
    assert_eq!((world.server.seen().len(), second.seen().len()), (1, 0));
    caller.write().await.unwrap();
    assert_eq!(second.seen().len(), 1, "the next call avoids the silent server");
}

async fn a_read_whose_connection_dies_is_repeated(wire: Wire) {
    let world = World::new(wire).await;
    world.server.script([Reply::Die, Reply::Die]);
    assert_eq!(world.caller().read().await.unwrap(), world.first);
    assert_eq!(world.server.seen().len(), 3);
}

fn no_leader() -> Reply {
    Reply::Error(500, None, "No cluster leader".into())
}

async fn a_write_waits_out_an_election(wire: Wire) {
    let world = World::new(wire).await;
    world.server.script([no_leader(), no_leader()]);
    world.caller().write().await.unwrap();
    assert_eq!(world.server.seen().len(), 3);
}

async fn a_lasting_election_ends_as_leaderless(wire: Wire) {
    let world = World::new(wire).await;
    world.server.script(vec![no_leader(); 1000]);
    let error = world.caller_with(Options::new().retry_window(ms(500))).read().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Leaderless, "{error}");
    // Pauses of at least 20, 40, 80, 160 and 320 ms leave room for no more.
    let tries = world.server.seen().len();
    assert!((2..=7).contains(&tries), "{tries} tries");
}

async fn a_closed_port_is_unreachable(wire: Wire) {
    let (world, closed) = (World::new(wire).await, closed_port());
    let address = closed.local_addr().unwrap();
    let caller = Caller::new(wire, &world.keys, &[address], Options::new().retry_window(ms(100)));
    let error = caller.write().await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_been_processed()), (ErrorKind::Unreachable, false));
    assert!(error.to_string().contains(&address.to_string()), "{error}");
}

fn slow_down(seconds: u32) -> Reply {
    Reply::Error(429, Some(("retry-after", seconds.to_string())), String::new())
}

#[tokio::test]
async fn retry_after_is_waited_out() {
    let world = World::new(Wire::Http2).await;
    world.server.script([slow_down(1)]);
    let began = Instant::now();
    world.caller().write().await.unwrap();
    assert!(began.elapsed() >= secs(1));
    assert_eq!(world.server.seen().len(), 2);
}

#[tokio::test]
async fn a_retry_after_beyond_the_timeout_is_an_error_without_the_wait() {
    let world = World::new(Wire::Http1).await;
    world.server.script([slow_down(3600)]);
    let error = world.caller().read().await.unwrap_err();
    assert_eq!((error.kind(), error.status()), (ErrorKind::RateLimited, Some(429)));
    assert_eq!(world.server.seen().len(), 1);
}

#[tokio::test]
async fn a_redirect_takes_the_token_only_to_an_origin_that_is_listed_or_allowed() {
    let world = World::new(Wire::Http2).await;
    let active = world.another_server("127.0.0.1:0").await;
    let origin = format!("https://{}", active.address);
    let redirect = |origin: &str| {
        Reply::Error(307, Some(("location", format!("{origin}/v1/kv/a"))), String::new())
    };
    let vault = Vault::builder(&world.keys, world.url()).token(Token::fixed("s3cret").unwrap());
    let write = async |vault: freshtls::vault::VaultBuilder, to: &str| {
        world.server.script([redirect(to)]);
        let vault = vault.options(Options::new().retry_window(ms(0)));
        soon(vault.build().unwrap().request(Method::PUT, "kv/a").send()).await
    };

    let unlisted = write(vault.clone(), &origin).await.unwrap_err();
    let without_tls = format!("http://{}", active.address);
    let downgraded = write(vault.clone().allow_redirect(&origin), &without_tls).await.unwrap_err();
    assert_eq!([unlisted.kind(), downgraded.kind()], [ErrorKind::RedirectRefused; 2]);
    assert_eq!(active.accepted(), 0);

    write(vault.clone().allow_redirect(&origin), &origin).await.unwrap();
    write(vault.address(&origin), &origin).await.unwrap();
    let tokens: Vec<_> = active.seen().into_iter().map(|seen| seen.token.unwrap()).collect();
    assert_eq!(tokens, ["s3cret"; 2]);
}

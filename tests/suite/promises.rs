//! The first five promises. The sixth needs a process of its own, so it is in `process`.

use std::fs;

use freshtls::http::Method;
use freshtls::metrics::Collector;
use freshtls::{Consul, ErrorKind, Keyloader, Nomad, Options, Reload, Token, Vault};

use crate::server::{Reply, Wire};
use crate::support::{Caller, Load, Logs, World, metric, ms, on_every_wire, soon, until};

on_every_wire!(
    never_stale_by_a_pooled_connection_or_a_resumed_session,
    never_stale_while_an_old_connection_is_busy,
    never_stale_under_load,
    never_dropped_slow_calls_and_streams_outlive_rotations,
    never_dropped_until_the_drain_deadline_cuts,
    never_worse_after_a_bad_reload,
    quiet_when_the_content_is_unchanged,
    no_secrets_out,
);

async fn never_stale_by_a_pooled_connection_or_a_resumed_session(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller();
    let mut expected = vec![world.first.clone(); 2];
    caller.read().await.unwrap();
    caller.write().await.unwrap();
    for _ in 0..3 {
        expected.extend(vec![world.rotate().await; 2]);
        caller.read().await.unwrap();
        caller.write().await.unwrap();
    }
    let seen = world.server.seen();
    assert_eq!(seen.iter().map(|call| call.serial.clone()).collect::<Vec<_>>(), expected);
    assert!(seen.iter().all(|call| !call.resumed));
    assert_eq!(world.server.accepted(), 4, "one connection for each generation");
}

async fn never_stale_while_an_old_connection_is_busy(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller();
    let _held = world.begin(&caller, Reply::Hold).await;
    let serial = world.rotate().await;
    caller.read().await.unwrap();
    assert_eq!(world.server.last().serial, serial);
}

async fn never_stale_under_load(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller();
    let load = Load::start(&caller);
    for _ in 0..10 {
        let serial = world.rotate().await;
        assert_eq!(caller.read().await.unwrap(), serial);
    }
    load.finish().await;
}

async fn never_dropped_slow_calls_and_streams_outlive_rotations(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller();
    let calls =
        [world.begin(&caller, Reply::Hold).await, world.begin(&caller, Reply::Stream).await];
    for _ in 0..3 {
        let serial = world.rotate().await;
        assert_eq!(caller.read().await.unwrap(), serial);
    }
    assert!(world.keys.status().draining_connections() >= 1);
    world.server.release();
    for call in calls {
        assert_eq!(call.await.unwrap().unwrap(), world.first);
    }
    assert_eq!(world.server.seen().len(), 5);
    until("old connections close", || world.server.open() == 1).await;
    until("none drains", || world.keys.status().draining_connections() == 0).await;
}

async fn never_dropped_until_the_drain_deadline_cuts(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller_with(Options::new().drain_deadline(ms(100)));
    let calls =
        [world.begin(&caller, Reply::Hold).await, world.begin(&caller, Reply::Stream).await];
    world.rotate().await;
    for call in calls {
        assert_eq!(call.await.unwrap().unwrap_err().kind(), ErrorKind::ConnectionLost);
    }
    until("old connections close", || world.server.open() == 0).await;
    until("none drains", || world.keys.status().draining_connections() == 0).await;
}

async fn never_worse_after_a_bad_reload(wire: Wire) {
    let logs = Logs::capture();
    let world = World::new(wire).await;
    fs::write(world.dir.cert(), "not a certificate").unwrap();
    let error = world.keys.reload().await.unwrap_err().to_string();

    world.caller().read().await.unwrap();
    assert_eq!(world.server.last().serial, world.first);
    assert_eq!(world.keys.status().health().last_error(), Some(error.as_str()));
    assert_eq!(metric(&world.keys, "last_reload_successful", ""), 0);
    assert_eq!(logs.count(&error), 1);
    assert!(Keyloader::builder(world.dir.files()).start().await.is_err(), "a bad first load");
}

async fn quiet_when_the_content_is_unchanged(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller();
    for comment in ["", "", "# written again\n"] {
        caller.read().await.unwrap();
        for path in [world.dir.cert(), world.dir.key(), world.dir.ca()] {
            fs::write(&path, format!("{comment}{}", fs::read_to_string(&path).unwrap())).unwrap();
        }
        assert_eq!(world.keys.reload().await.unwrap(), Reload::Unchanged);
    }
    caller.read().await.unwrap();
    assert_eq!((world.keys.current().number(), world.server.accepted()), (1, 1));
}

async fn no_secrets_out(wire: Wire) {
    const SECRET: &str = "b6f3e0c4-token-that-must-not-leak";
    let logs = Logs::capture();
    let world = World::new(wire).await;
    let token_file = world.spare_file("token");
    fs::write(&token_file, format!("{SECRET}\n")).unwrap();
    let token = Token::from_file(&token_file).await.unwrap();
    let consul = Consul::builder(&world.keys, world.url()).token(token.clone());
    let vault = Vault::builder(&world.keys, world.url()).token(token.clone());
    let nomad =
        Nomad::builder(&world.keys).address(world.server.address.to_string()).token(token.clone());
    let mut out = format!("{token:?} {consul:?} {vault:?} {nomad:?}");
    let (consul, nomad) = (consul.build().unwrap(), nomad.build().unwrap());
    let request = consul.request(Method::GET, "kv/a").header("authorization", SECRET);
    out += &format!("{consul:?} {nomad:?} {:?} {request:?}", vault.build().unwrap());
    let caller = if wire == Wire::Rpc { Caller::Rpc(nomad) } else { Caller::Http(consul) };

    // Servers quote the token in some errors, and those that are retried are logged.
    let quoting = |text| Reply::Error(500, None, format!("{SECRET}: {text}"));
    world.server.script([quoting("leadership lost"), quoting("no such thing")]);
    let error = caller.read().await.unwrap_err();
    assert_eq!(world.server.last().token.as_deref(), Some(SECRET));
    out += &format!("{error} {error:?}");

    let key = fs::read_to_string(world.dir.key()).unwrap();
    let damaged = [key.replace('\n', " "), key[..key.len() - 40].into(), key.replace("END", "AND")];
    for content in damaged {
        fs::write(world.dir.key(), content).unwrap();
        out += &format!("{:?}", soon(world.keys.reload()).await);
    }
    for misplaced in [world.dir.ca(), world.dir.cert()] {
        fs::write(world.dir.key(), &key).unwrap();
        fs::write(misplaced, &key).unwrap();
        let error = world.keys.reload().await.unwrap_err();
        out += &format!("{error} {error:?} {:?} {:?}", world.keys, world.keys.status());
    }
    let collector = Collector::new().keyloader(&world.keys).token(&token);
    out += &format!("{collector:?} {} {}", collector.text(), logs.text());

    assert!(logs.count("leadership lost") > 0 && logs.count("cannot load") > 0);
    let pieces = key.lines().filter(|line| line.len() >= 24 && !line.starts_with('-'));
    for secret in pieces.map(|line| &line[line.len() - 24..]).chain([SECRET]) {
        assert!(!out.contains(secret), "{secret} is in {out}");
    }
}

//! Telling the process, and taking back what harms it.

use std::io::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use freshtls::Timestamp;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::Signal;

use super::rig::{DUE, Rig, Service};
use crate::support::{Running, finish, until};

/// A verdict of harm takes this long.
const SHORT_VERDICT: [&str; 2] = ["--verify-timeout", "2s"];

#[tokio::test]
async fn a_command_that_fails_is_run_again_until_it_works() {
    let rig = Rig::new().await;
    rig.process.set_reload_broken(true);
    let service = Service::start(rig.renew(&[])).await;
    assert_retried_until_it_works(&rig, &service).await;
}

#[tokio::test]
async fn a_command_that_fails_is_run_again_with_no_listener_to_look_at() {
    let rig = Rig::new().await;
    rig.process.set_reload_broken(true);
    let service = Service::start(rig.writing(&["--exec", &rig.process.reload_command()])).await;
    assert_retried_until_it_works(&rig, &service).await;
}

#[tokio::test]
async fn one_run_outlasts_a_command_that_fails_for_a_while() {
    let rig = Rig::new().await;
    rig.process.set_reload_broken(true);
    let running = Running::start(&mut rig.renew(&["--once", "--verify-timeout", "30s"]));
    until("it has failed three times", async || rig.process.attempts() >= 3).await;
    rig.process.set_reload_broken(false);
    assert_eq!(running.exit_code().await, Some(0));
    assert_eq!(rig.process.reloads(), rig.vault.signed());
}

#[tokio::test]
async fn the_next_run_sends_the_signal_that_the_last_could_not() {
    let rig = Rig::new().await;
    let flags = ["--once", "--verify-timeout", "1s", "--exec", &rig.process.reload_command()];
    rig.process.set_reload_broken(true);
    finish(&mut rig.writing(&flags)).await.assert_code(1);
    rig.process.set_reload_broken(false);
    finish(&mut rig.writing(&flags)).await.assert_code(0);
    assert_eq!(rig.vault.signed(), [rig.on_disk()]);
    assert_eq!(rig.process.reloads(), [rig.on_disk()]);
}

#[tokio::test]
async fn the_next_run_rolls_back_after_sigterm_before_the_verdict() {
    assert_the_next_run_rolls_back(Signal::TERM).await;
}

#[tokio::test]
async fn the_next_run_rolls_back_after_sigkill_before_the_verdict() {
    assert_the_next_run_rolls_back(Signal::KILL).await;
}

#[tokio::test]
async fn three_runs_with_a_harmful_role_do_harm_once() {
    assert_harm_is_done_once(&Rig::with_plain_files(DUE).await).await;
}

#[tokio::test]
async fn force_ends_the_pause_after_a_rollback() {
    let rig = Rig::with_plain_files(DUE).await;
    rig.vault.behaviour().is_role_harmful = true;
    rig.once(&SHORT_VERDICT).await.assert_code(1);
    rig.once(&[&["--force"], &SHORT_VERDICT[..]].concat()).await.assert_code(1);
    let is_restored = |serial| serial == rig.first_serial();
    let reloads: Vec<_> = rig.process.reloads().into_iter().map(is_restored).collect();
    assert_eq!(reloads, [false, true, false, true]);
}

#[tokio::test]
async fn a_renewal_that_waits_for_its_turn_is_healthy() {
    let rig = Rig::after_first_run().await;
    let served = rig.on_disk();
    finish(&mut rig.renew(&["--write-only", "--force"])).await.assert_code(0);
    // Slots of ten seconds, of which ours is half a round away.
    let turn = format!("{}/100", (Timestamp::now().unix() / 10 + 50) % 100 + 1);
    let mut service = Service::start(rig.renew(&["--turn", &turn])).await;
    service.running.logged_line("the signal waits until").await;
    assert_eq!((service.health().await, rig.process.serves()), (200, served));
    assert_eq!(service.status().await["certificates"][0]["confirmed"], false);
}

#[tokio::test]
async fn a_running_renew_takes_harm_back_and_is_unhealthy_until_the_role_is_mended() {
    let rig = Rig::with_plain_files(DUE).await;
    rig.vault.behaviour().is_role_harmful = true;
    let service = Service::start(rig.renew(&SHORT_VERDICT)).await;
    until("the pause shows", async || service.status().await.to_string().contains("did harm"))
        .await;
    assert_eq!(rig.process.reloads(), [rig.vault.signed()[0].clone(), rig.first_serial()]);
    assert_eq!(service.health().await, 503);

    rig.vault.behaviour().is_role_harmful = false;
    service.running.signal(Signal::HUP);
    service.until_healthy().await;
    assert_eq!(rig.process.reloads()[2..], [rig.vault.last_signed()]);
}

#[tokio::test]
async fn a_listener_that_goes_down_before_its_turn_gets_no_signal_and_no_rollback() {
    let rig = Rig::after_first_run().await;
    // Of four slots of 2 s, ours is the one that begins in 4 to 6 s.
    let slot = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() / 2;
    let turn = format!("{}/4", (slot + 3) % 4 + 1);
    let mut command = rig.renew(&["--once", "--force", "--turn", &turn]);
    let running = Running::start(command.args(SHORT_VERDICT));
    until("the listener was looked at with the new files", async || {
        rig.vault.signed().get(1).is_some_and(|serial| rig.process.has_answered(serial))
    })
    .await;
    rig.process.set_down(true);

    assert_eq!(running.exit_code().await, Some(1));
    assert_eq!(rig.process.attempts(), 1);
    assert_eq!(rig.on_disk(), rig.vault.signed()[1]);

    rig.process.set_down(false);
    rig.once(&[]).await.assert_code(0);
    assert_eq!(rig.process.reloads(), rig.vault.signed());
}

#[tokio::test]
async fn the_signal_goes_out_though_nobody_reads_our_output() {
    let rig = Rig::new().await;
    let (_reader, mut writer) = std::io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while writer.write(&[b'.'; 512]).is_ok() {}
    fcntl_setfl(&writer, OFlags::empty()).unwrap();

    let mut command = rig.renew(&[]);
    let _child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    until("the process reloads", async || !rig.process.reloads().is_empty()).await;
    assert_eq!(rig.process.reloads(), rig.vault.signed());
}

async fn assert_retried_until_it_works(rig: &Rig, service: &Service) {
    until("it has failed four times", async || {
        assert_eq!(service.health().await, 503);
        rig.process.attempts() >= 4
    })
    .await;
    assert!(service.failing_steps().await.contains(&"signal".into()));

    rig.process.set_reload_broken(false);
    service.until_healthy().await;
    assert_eq!(rig.vault.signed(), [rig.on_disk()]);
    assert_eq!(rig.process.reloads(), [rig.on_disk()]);
    until("no step fails", async || service.failing_steps().await.is_empty()).await;
}

async fn assert_the_next_run_rolls_back(stop: Signal) {
    let rig = Rig::after_first_run().await;
    let good = rig.on_disk();
    rig.vault.behaviour().is_role_harmful = true;
    let running = Running::start(&mut rig.renew(&["--once", "--force", "--verify-timeout", "5m"]));
    until("the harmful leaf is served", async || rig.process.serves() != good).await;
    running.signal(stop);
    assert_ne!(running.exit_code().await, Some(0));
    let harmful = rig.on_disk();
    assert_ne!(harmful, good);

    let ended = rig.once(&SHORT_VERDICT).await;
    assert_eq!(rig.on_disk(), good, "{ended:?}");
    assert_eq!(rig.process.reloads(), [good.clone(), harmful, good], "{ended:?}");
}

async fn assert_harm_is_done_once(rig: &Rig) {
    let flags = SHORT_VERDICT;
    let good = rig.on_disk();
    let (signed, reloads) = (rig.vault.signed().len(), rig.process.reloads().len());
    rig.vault.behaviour().is_role_harmful = true;
    for _ in 0..3 {
        let ended = rig.once(&flags).await;
        ended.assert_code(1);
        let harmful = rig.vault.signed()[signed].clone();
        assert_eq!(rig.process.reloads()[reloads..], [harmful, good.clone()], "{ended:?}");
        assert_eq!(rig.on_disk(), good);
    }

    rig.vault.behaviour().is_role_harmful = false;
    rig.once(&flags).await.assert_code(0);
    assert_eq!(rig.process.serves(), rig.vault.last_signed());
}

#[tokio::test]
async fn a_command_that_takes_too_long_ends_with_its_children() {
    let rig = Rig::new().await;
    let exec = "/bin/sh -c '/bin/sleep 600 & echo $! > child; wait'";
    let flags = ["--once", "--exec", exec, "--exec-timeout", "2s", "--verify-timeout", "100ms"];
    finish(&mut rig.writing(&flags)).await.assert_code(1);
    let status = format!("/proc/{}/stat", rig.read("child").trim().parse::<u32>().unwrap());
    // Whoever inherits it may be slow to reap it.
    let has_ended = || std::fs::read_to_string(&status).map_or(true, |it| it.contains(") Z "));
    until("the child has ended", async || has_ended()).await;
}

#[tokio::test]
async fn the_first_4_kib_of_each_of_a_commands_outputs_are_logged() {
    let rig = Rig::new().await;
    let exec = "/bin/sh -c 'printf %0200000d 0; printf %0200000d 0 >&2'";
    let ended = finish(&mut rig.writing(&["--once", "--exec", exec])).await;
    ended.assert_code(0);
    let logged = ended.stderr.split("says: ").skip(1);
    let zeros: Vec<_> =
        logged.map(|text| text.bytes().take_while(|byte| *byte == b'0').count()).collect();
    assert_eq!(zeros, [4096, 4096]);
}

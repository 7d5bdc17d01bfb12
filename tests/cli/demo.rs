use rustix::process::Signal;

use crate::support::{Running, after, finish, freshtls};

#[tokio::test]
async fn the_demo_shows_load_once_failing_and_freshtls_not() {
    let ended = finish(&mut freshtls(&["demo"])).await;
    assert_eq!(ended.code, 0, "{ended:#?}");
    let last_row = ended.stdout.lines().rfind(|line| line.contains('|')).unwrap();
    let (load_once, fresh) = last_row.split_once('|').unwrap();
    assert_eq!(
        (load_once.matches("FAIL").count(), fresh.matches("FAIL").count()),
        (3, 0),
        "{last_row}"
    );
    assert!(ended.stdout.contains("stand-ins") && ended.stdout.contains("freshtls:    0 of "));
    assert!(ended.stdout.contains("calls fell back") && !ended.stdout.contains(" 0 calls fell"));
    assert!(!ended.stdout.contains('\x1b'), "a pipe gets no colours");
    assert_eq!(ended.stderr, "", "no log line breaks into the table");

    // The note names the certificate that the servers saw last before the refused one.
    let (before, rest) = ended.stdout.split_once("freshtls falls back to ").unwrap();
    let rewritten: Vec<_> = before.split("rewritten with serial ").skip(1).collect();
    assert_eq!(rest[..5], rewritten[rewritten.len() - 2][..5], "{}", ended.stdout);
}

#[tokio::test]
async fn the_demo_logs_when_a_level_is_asked_for() {
    let mut running = Running::start(&mut freshtls(&["demo", "--log-level", "info"]));
    assert!(running.logged_line("loaded a certificate").await.contains("identity=\"demo\""));
    running.signal(Signal::TERM);
    assert_eq!(running.exit_code().await, Some(1));
}

#[tokio::test]
async fn a_demo_that_cannot_go_on_says_why_though_it_has_no_log() {
    let ended = finish(&mut after("exec >/dev/full", &freshtls(&["demo"]))).await;
    assert!(ended.code == 1 && ended.stderr.contains("No space left"), "{ended:?}");
}

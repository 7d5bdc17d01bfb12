use crate::support::{finish, freshtls};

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
}

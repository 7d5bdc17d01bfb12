//! The start's waits, the pace of retries, and tasks that a reload replaces, under paused time.

use std::net::TcpListener;

use tokio::time::{Instant, sleep};

use super::*;
use crate::testing::{Authority, CertDir, Issued, Leaf, Writer};

const SECOND: Duration = Duration::from_secs(1);

struct Host {
    dir: CertDir,
    issued: Issued,
}

impl Host {
    fn new() -> Self {
        let ca = Authority::new("ca");
        let issued = ca.issue(Leaf::client());
        Self { dir: CertDir::new(Writer::Rename, &issued, &ca.root_pem()), issued }
    }

    fn head(&self, name: &str) -> String {
        let listen = format!("unix:{}/{name}.sock", self.dir.path().display());
        format!("[[route]]\nname = {name:?}\nlisten = {listen:?}\nto = \"https://127.0.0.1:1\"\n")
    }

    fn sound(&self) -> String {
        let cert = self.dir.cert();
        let key = self.dir.key();
        let ca = self.dir.ca();
        self.head("sound") + &format!("cert = {cert:?}\nkey = {key:?}\nca = {ca:?}\n")
    }

    /// It waits until [`deliver_key`](Self::deliver_key).
    fn late(&self) -> String {
        let cert = self.dir.cert();
        let ca = self.dir.ca();
        self.head("late") + &format!("cert = {cert:?}\nkey = \"late.pem\"\nca = {ca:?}\n")
    }

    fn issued_by_vault(&self) -> String {
        self.head("issued") + "[route.vault_pki]\nrole = \"pki/web\"\ncommon_name = \"web\"\n"
    }

    fn deliver_key(&self) {
        CertDir::replace(self.dir.path().join("late.pem"), self.issued.key_pem());
    }

    fn file(&self, text: &str) -> RouteFile {
        RouteFile::parse(text.as_bytes(), &self.dir.path().join("routes.toml")).unwrap()
    }

    fn has(&self, socket: &str) -> bool {
        self.dir.path().join(socket).exists()
    }

    async fn start(&self, text: &str, patience: Duration) -> Result<Proxy, Error> {
        Supervisor::new(no_settings().wait_for_files(patience)).start(self.file(text)).await
    }

    async fn supervise(&self, text: &str) -> (Supervision, mpsc::UnboundedReceiver<Report>) {
        let table = Arc::new(Table::new(Vec::new(), Monitor::new()));
        table.serve(None);
        let mut supervision = Supervision::new(table, no_settings(), None, false);
        let (reports, reported) = mpsc::unbounded_channel();
        supervision.start(self.file(text), reports).await.unwrap();
        (supervision, reported)
    }
}

fn no_settings() -> Settings {
    Settings::from_vars([("", ""); 0])
}

#[tokio::test(start_paused = true)]
async fn a_start_leaves_a_route_behind_when_its_patience_ends() {
    for patience in [Duration::ZERO, SECOND * 60] {
        let host = Host::new();
        let began = Instant::now();
        let proxy = host.start(&(host.sound() + &host.late()), patience).await.unwrap();
        assert_eq!(began.elapsed().as_secs(), patience.as_secs());
        assert_eq!(proxy.monitor().waiting_routes()[0].0, "late");
        host.deliver_key();
        sleep(SECOND * 3).await;
        assert_eq!(proxy.monitor().routes().len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_start_ends_as_soon_as_the_last_route_serves() {
    let host = Host::new();
    let began = Instant::now();
    let text = host.sound() + &host.late();
    let (proxy, ()) = tokio::join!(host.start(&text, SECOND * 60), async {
        sleep(SECOND * 20).await;
        assert!(host.has("sound.sock") && !host.has("late.sock"));
        host.deliver_key();
    });
    assert!((20..=22).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    assert_eq!(proxy.unwrap().monitor().routes().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_start_in_which_no_route_serves_fails_with_the_cause() {
    let host = Host::new();
    let began = Instant::now();
    let error = host.start(&host.late(), SECOND * 60).await.unwrap_err();
    assert!(error.to_string().contains("late.pem"), "{error}");
    assert_eq!(began.elapsed().as_secs(), 60);
}

#[tokio::test(start_paused = true)]
async fn a_port_that_is_taken_ends_the_start_at_once() {
    let host = Host::new();
    let began = Instant::now();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = format!("unix:{}/sound.sock", host.dir.path().display());
    let text = host.sound().replace(&socket, &taken.local_addr().unwrap().to_string());
    let error = host.start(&(text + &host.late()), SECOND * 60).await.unwrap_err();
    assert!(error.to_string().contains("choose a free port"), "{error}");
    assert_eq!(began.elapsed().as_secs(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_first_attempt_that_hangs_holds_the_start_up_only_briefly() {
    let host = Host::new();
    let began = Instant::now();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let settings = Settings::from_vars([
        ("VAULT_ADDR", format!("https://{}", silent.local_addr().unwrap())),
        ("VAULT_CACERT", host.dir.ca().display().to_string()),
        ("VAULT_TOKEN", "token".into()),
    ]);
    let file = host.file(&(host.issued_by_vault() + &host.sound()));
    let proxy = Supervisor::new(settings).start(file).await.unwrap();
    assert_eq!(began.elapsed().as_secs(), FIRST_ATTEMPT.as_secs());
    assert_eq!(proxy.monitor().routes()[0].name, "sound");
}

#[tokio::test(start_paused = true)]
async fn retries_begin_quickly_and_slow_down_to_a_second_or_two() {
    let host = Host::new();
    let (_supervision, mut reports) = host.supervise(&host.late()).await;
    let mut pauses = Vec::new();
    for _ in 0..12 {
        let began = Instant::now();
        assert!(reports.recv().await.unwrap().outcome.is_err());
        pauses.push(began.elapsed().as_millis());
    }
    // An attempt itself takes a moment, since it gives a writer time to finish.
    assert!(pauses[0] < 100 && (100..300).contains(&pauses[1]), "{pauses:?}");
    assert!(pauses[5..].iter().all(|pause| (1000..2100).contains(pause)), "{pauses:?}");
}

#[tokio::test(start_paused = true)]
async fn the_task_of_a_replaced_route_ends_and_never_binds() {
    for is_removed in [false, true] {
        let host = Host::new();
        let (mut supervision, mut reports) = host.supervise(&(host.sound() + &host.late())).await;
        sleep(SECOND).await;
        let moved = host.late().replace("late.sock", "moved.sock");
        let text = if is_removed { host.sound() } else { host.sound() + &moved };
        supervision.apply(host.file(&text)).await.unwrap();
        host.deliver_key();
        sleep(SECOND * 3).await;
        assert_eq!((host.has("late.sock"), host.has("moved.sock")), (false, !is_removed));
        assert!(reports.is_closed());
        while let Some(report) = reports.recv().await {
            assert_eq!(report.outcome.is_ok(), report.name == "sound");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn routes_that_are_replaced_leave_no_task_behind() {
    let host = Host::new();
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let (mut supervision, _reported) = host.supervise(&host.sound()).await;
    sleep(SECOND * 3).await;
    let before = tasks();
    for _ in 0..5 {
        for text in [host.sound() + "max_connections = 5\n", host.sound()] {
            supervision.apply(host.file(&text)).await.unwrap();
            sleep(SECOND * 3).await;
        }
    }
    assert_eq!(tasks(), before);
}

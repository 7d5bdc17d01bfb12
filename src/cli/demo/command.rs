//! `freshtls demo`: two clients side by side while their certificate rotates.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior};

use super::load_once::LoadOnce;
use crate::cli::process::{Failure, print_line};
use crate::hashicorp::consul::client::Consul;
use crate::hashicorp::nomad::client::Nomad;
use crate::hashicorp::vault::client::Vault;
use crate::identity::keyloader::Keyloader;
use crate::identity::status::Status;
use crate::net::options::Options;
use crate::testing::authority::{Authority, Issued, Leaf};
use crate::testing::cert_dir::{CertDir, Writer};
use crate::testing::exchange::Speaks;
use crate::testing::stand_in::StandIn;
use crate::util::time::Timestamp;

pub(crate) async fn run() -> Result<ExitCode, Failure> {
    // Ending by return rather than by the signal removes the temporary keys.
    let stop = crate::cli::process::stop_signal()?;
    tokio::select! {
        outcome = async { Demo::start().await?.play().await } => outcome,
        () = stop => Ok(ExitCode::FAILURE),
    }
}

struct Demo {
    ca: Authority,
    next_ca: Authority,
    dir: CertDir,
    /// Every certificate that was written, oldest first.
    issued: Vec<Issued>,
    servers: [StandIn; 3],
    keys: Keyloader,
    clients: (Nomad, Consul, Vault),
    load_once: LoadOnce,
    colour: bool,
}

#[derive(Default)]
struct Tally {
    calls: u32,
    failed: u32,
    stale: u32,
    fell_back: u32,
    /// The serial that a server saw in the first call that fell back.
    first_fall_back: Option<String>,
    first_error: Option<String>,
    /// The serial that each server last saw, or `None` after a failure.
    latest: [Option<String>; 3],
}

impl Tally {
    fn record(&mut self, server: usize, outcome: Result<String, String>) {
        self.calls += 1;
        self.failed += u32::from(outcome.is_err());
        self.first_error = self.first_error.take().or(outcome.clone().err());
        self.latest[server] = outcome.ok();
    }
}

impl Demo {
    async fn start() -> Result<Self, Failure> {
        let ca = Authority::new("Demo Root").intermediate("Demo Issuer");
        let first = ca.issue(Leaf::client().lifetime(LIFETIME));
        let dir = CertDir::new(Writer::Rename, &first, &ca.root_pem());
        let start = async |speaks| StandIn::builder(speaks, &ca).start().await;
        let servers =
            [start(Speaks::NomadRpc).await, start(Speaks::Http2).await, start(Speaks::Http1).await];
        let keys = Keyloader::builder(dir.files()).name("demo").reload_on_sighup().start().await?;
        let options = || Options::new().fall_back(Duration::from_secs(60));
        let clients = (
            Nomad::builder(&keys)
                .address(servers[0].address().to_string())
                .options(options())
                .build()?,
            Consul::builder(&keys, servers[1].url()).options(options()).build()?,
            Vault::builder(&keys, servers[2].url()).options(options()).build()?,
        );
        let load_once = LoadOnce::new(dir.cert(), dir.key(), dir.ca());
        let colour = std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        let next_ca = Authority::new("Next Root").intermediate("Next Issuer");
        Ok(Self {
            ca,
            next_ca,
            dir,
            issued: vec![first],
            servers,
            keys,
            clients,
            load_once,
            colour,
        })
    }

    async fn play(mut self) -> Result<ExitCode, Failure> {
        print_line(INTRODUCTION)?;
        let mut old = Tally::default();
        let mut fresh = Tally::default();
        let mut ticks = tokio::time::interval(Duration::from_secs(1) / ROUNDS_A_SECOND);
        let mut told_of_expiry = false;
        let mut told_of_fall_back = false;
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let began = Instant::now();
        for second in 0..=LAST_SECOND {
            let first_expiry = self.issued[0].certificate().not_after();
            if first_expiry.remaining().is_none() && !std::mem::replace(&mut told_of_expiry, true) {
                self.event("the first certificate has expired; open connections hide that")?;
            }
            self.act(second)?;
            // Certificates expire by the clock, so a slow machine makes fewer calls, not a longer second.
            loop {
                ticks.tick().await;
                self.round(&mut old, &mut fresh).await;
                if !told_of_fall_back && let Some(serial) = &fresh.first_fall_back {
                    told_of_fall_back = true;
                    self.event(&format!(
                        "they refuse it, and freshtls falls back to {}, which they last accepted (--fall-back)",
                        short(serial)
                    ))?;
                }
                if began.elapsed().as_secs() > second.into() {
                    break;
                }
            }
            print_line(format!(
                "{second:>3}s  {}  |  {}",
                self.cells(&old, first_expiry),
                self.cells(&fresh, self.expiry_in_use())
            ))?;
        }
        self.conclude(&old, &fresh)
    }

    fn act(&mut self, second: u32) -> std::io::Result<()> {
        match second {
            3 | 6 | 9 => {
                // The last of these must outlast the refusal of its successor.
                let lifetime = if second == 9 { LIFETIME * 2 } else { LIFETIME };
                let serial = self.write(self.ca.issue(Leaf::client().lifetime(lifetime)));
                self.event(&format!(
                    "the files are rewritten with serial {serial}; no signal is sent"
                ))
            }
            RESTART_SECOND => {
                self.servers.iter().for_each(StandIn::restart);
                self.event("the servers restart, so every client must connect again")
            }
            EARLY_SECOND => {
                let serial = self.write(self.next_ca.issue(Leaf::client().lifetime(LIFETIME * 2)));
                self.event(&format!(
                    "the files are rewritten with serial {serial}, from a CA that the servers lack"
                ))
            }
            TRUST_SECOND => {
                let roots = self.ca.root_pem() + &self.next_ca.root_pem();
                for server in &self.servers {
                    server.reconfigure(&self.ca.issue(Leaf::server()), &roots);
                }
                self.event("the servers get the new CA, and the fall-back ends by itself")
            }
            _ => Ok(()),
        }
    }

    /// Returns the end of its serial.
    fn write(&mut self, next: Issued) -> String {
        self.dir.rotate(&next);
        let serial = short(next.serial()).to_owned();
        self.issued.push(next);
        serial
    }

    async fn round(&self, old: &mut Tally, fresh: &mut Tally) {
        let (nomad, consul, vault) = &self.clients;
        let age = |serial: &str| self.issued.iter().position(|issued| issued.serial() == serial);
        for (index, server) in self.servers.iter().enumerate() {
            let saw = || server.last_serial().unwrap_or_default();
            let outcome = match index {
                0 => self.load_once.rpc(server.address(), "Status.Leader").await.map(drop),
                _ => self.load_once.get(&server.url()).await.map(drop),
            };
            old.record(index, outcome.map(|()| saw()).map_err(|error| error.to_string()));

            let before = self.keys.status();
            let loaded = before.generation().leaf().and_then(|leaf| age(leaf.serial()));
            let outcome = match index {
                0 => nomad.leader().await.map(drop),
                1 => consul.leader().await.map(drop),
                _ => vault.request(hyper::Method::GET, "sys/health").send().await.map(drop),
            };
            if outcome.is_ok() && age(&saw()) < loaded {
                let address = server.address().to_string();
                let status = self.keys.status();
                let refuses =
                    |status: &Status| status.refusals().iter().any(|it| it.server() == address);
                if refuses(&before) || refuses(&status) {
                    fresh.fell_back += 1;
                    fresh.first_fall_back.get_or_insert_with(saw);
                } else {
                    fresh.stale += 1;
                }
            }
            fresh.record(index, outcome.map(|()| saw()).map_err(|error| error.to_string()));
        }
    }

    fn conclude(&self, old: &Tally, fresh: &Tally) -> Result<ExitCode, Failure> {
        let why = |tally: &Tally| {
            tally.first_error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default()
        };
        let rotations = self.issued.len() - 1;
        print_line(format!(
            "\nloaded once: {} of {} calls failed{}",
            old.failed,
            old.calls,
            why(old)
        ))?;
        print_line(format!(
            "freshtls:    {} of {} calls failed{} and {} were stale, in {rotations} rotations",
            fresh.failed,
            fresh.calls,
            why(fresh),
            fresh.stale
        ))?;
        print_line(format!(
            "             {} calls fell back to the last accepted certificate while a server refused the new one",
            fresh.fell_back
        ))?;
        let on_latest = fresh
            .latest
            .iter()
            .all(|serial| serial.as_deref() == Some(self.issued[rotations].serial()));
        let held = fresh.failed == 0 && fresh.stale == 0 && on_latest;
        print_line(if held {
            self.paint(GREEN, "The promises held.")
        } else {
            self.paint(RED, "The promises did not hold.")
        })?;
        Ok(if held { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn expiry_in_use(&self) -> Timestamp {
        Timestamp::from_unix(Timestamp::now().unix() + self.keys.status().expires_in_seconds())
    }

    fn cells(&self, tally: &Tally, expiry: Timestamp) -> String {
        let serials = tally.latest.each_ref().map(|seen| match seen {
            Some(serial) => format!("{:<6}", short(serial)),
            None => self.paint(RED, "FAIL  "),
        });
        let left = expiry.unix() - Timestamp::now().unix();
        let left = self.paint(if left > 0 { GREEN } else { RED }, &format!("{left:>5}s"));
        format!("{} {left} {:>6}", serials.join(" "), tally.failed)
    }

    fn event(&self, text: &str) -> std::io::Result<()> {
        print_line(self.paint(CYAN, &format!("   -- {text}")))
    }

    fn paint(&self, colour: u8, text: &str) -> String {
        if self.colour { format!("\x1b[{colour}m{text}\x1b[0m") } else { text.into() }
    }
}

fn short(serial: &str) -> &str {
    &serial[serial.len().saturating_sub(5)..]
}

const INTRODUCTION: &str = "\
Two clients read the same certificate files, and call three mTLS servers. The
servers are in-process stand-ins for Nomad (RPC), Consul (HTTP/2) and Vault
(HTTP/1.1). Certificates live for seconds, and are rewritten as consul-template does it.
Under each server is the end of the serial that it saw.

      LOADED ONCE                         |  FRESHTLS
      nomad  consul vault  expiry failed  |  nomad  consul vault  expiry failed";
const LIFETIME: Duration = Duration::from_secs(6);
const RESTART_SECOND: u32 = 8;
const EARLY_SECOND: u32 = 11;
const TRUST_SECOND: u32 = 13;
const LAST_SECOND: u32 = 16;
const ROUNDS_A_SECOND: u32 = 10;
const RED: u8 = 31;
const GREEN: u8 = 32;
const CYAN: u8 = 36;

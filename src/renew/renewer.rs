//! The loop of one certificate.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::delivery::{Change, Delivered, Delivery};
use super::directory::Link;
use super::monitor::{Progress, RenewMonitor, Step};
use super::settings::RenewSettings;
use super::supply::{Supply, poll_interval};
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::identity::keyloader::{Changes, Keyloader};
use crate::refresh::requests::{Outcome, Reload, Reloader};
use crate::refresh::task::{Refresh, Trigger, keep_fresh};
use crate::util::backoff::Backoff;
use crate::util::time::after;

/// Keeps certificates issued, written and served.
pub struct Renewer(Vec<RenewLoop>);

impl Renewer {
    /// Takes each directory. With `force`, each certificate is issued anew once.
    ///
    /// # Errors
    /// When a setting is wrong, a directory is in use, or another program's files are not usable.
    pub async fn new(
        certificates: &[RenewSettings],
        sources: &Settings,
        force: bool,
    ) -> Result<Self, Error> {
        let mut all = Vec::new();
        for settings in certificates {
            all.push(RenewLoop::new(settings, sources, force).await?);
        }
        Ok(Self(all))
    }

    /// A view for the status and the metrics.
    pub fn monitor(&self) -> RenewMonitor {
        RenewMonitor(self.0.iter().map(|each| each.progress.clone()).collect())
    }

    /// Does what is needed now. Returns whether all is in place and verified.
    pub async fn run_once(&mut self) -> bool {
        join_all(self.0.iter_mut().map(RenewLoop::pass)).await;
        self.0.iter().all(|each| each.progress.fault().is_none())
    }

    /// Does what is needed, whenever it is. SIGHUP has it look, and try again, at once.
    ///
    /// # Errors
    /// When SIGHUP cannot be handled.
    pub async fn run(self) -> Result<(), Error> {
        let (mut loops, mut alive) = (Vec::new(), Vec::new());
        for each in self.0 {
            let (reloader, requests) = Reloader::with_sighup(true)
                .map_err(|finding| LoadError::new("the certificates", finding))?;
            loops.push(keep_fresh(each, requests));
            alive.push(reloader);
        }
        join_all(loops).await;
        Ok(())
    }
}

struct RenewLoop {
    source: Source,
    delivery: Delivery,
    progress: Arc<Progress>,
    next_pass: Instant,
    backoff: Backoff,
}

enum Source {
    Vault(Box<Supply>),
    /// Files that another program writes.
    Files {
        keys: Keyloader,
        changes: Changes,
        told: Option<Keyloader>,
    },
}

impl RenewLoop {
    async fn new(settings: &RenewSettings, sources: &Settings, force: bool) -> Result<Self, Error> {
        settings.misfit().map_or(Ok(()), |rule| Err(Error::invalid(rule)))?;
        let delivery = Delivery::new(settings)?;
        let source = match settings.identity.vault_pki.as_ref().zip(settings.out.as_ref()) {
            Some((asked, out)) => {
                let mut supply = Supply::open(settings, asked, out, sources).await?;
                supply.is_forced = force;
                Source::Vault(Box::new(supply))
            }
            None => {
                let keys = sources.keyloader(settings.name(), &settings.identity).await?;
                Source::Files { changes: keys.subscribe(), keys, told: None }
            }
        };
        let progress = Progress::new(printable(settings.name()));
        Ok(Self {
            source,
            delivery,
            progress,
            next_pass: Instant::now(),
            backoff: Backoff::patient(),
        })
    }

    async fn pass(&mut self) {
        let (delivery, progress) = (&mut self.delivery, &*self.progress);
        let pause = match &mut self.source {
            Source::Vault(supply) => renew(supply, delivery, progress).await,
            Source::Files { keys, told, .. } => follow(keys, told, delivery, progress).await,
        };
        if progress.fault().is_none() {
            self.backoff.reset();
        }
        self.next_pass = after(if progress.fault().is_some() {
            self.backoff.next_pause().max(MIN_PAUSE)
        } else {
            pause
        });
    }
}

impl Refresh for RenewLoop {
    async fn due(&mut self) {
        match &mut self.source {
            Source::Vault(_) => sleep_until(self.next_pass).await,
            Source::Files { changes, .. } => {
                if timeout_at(self.next_pass, changes.changed()).await.is_ok() {
                    self.delivery.start_over();
                }
            }
        }
    }

    async fn refresh(&mut self, trigger: Trigger) -> Outcome {
        if trigger != Trigger::Due {
            self.delivery.start_over();
            if let Source::Vault(supply) = &mut self.source {
                supply.resume();
            }
        }
        self.pass().await;
        Ok(Reload::Unchanged)
    }
}

/// Writes and delivers a CA file, a leaf, or the one and then the other. Returns the time until the next pass.
async fn renew(supply: &mut Supply, delivery: &mut Delivery, progress: &Progress) -> Duration {
    let mut pause = MIN_PAUSE;
    for round in 0..3 {
        let has_written = supply.advance(progress).await == Some(true);
        if has_written {
            delivery.start_over();
        } else if round > 0 {
            break;
        }
        let (Some(new), old) =
            (supply.read(Link::Current).await, supply.read(Link::Previous).await)
        else {
            break;
        };
        progress.on_disk(&new.leaf, Some(new.due().into()));
        let until_due = new.due().duration_since(SystemTime::now()).unwrap_or_default();
        pause = until_due.min(poll_interval(Some(&new)).mul_f64(0.5 + fastrand::f64() / 2.0));
        let is_untold = !supply.on_disk(|directory| directory.is_current(Link::Signalled)).await;
        match delivery
            .deliver(
                &Change { new: &new.keys, old: old.as_ref().map(|old| &old.keys), is_untold },
                progress,
            )
            .await
        {
            Delivered::Yes if is_untold => {
                progress.check(
                    Step::Write,
                    supply
                        .on_disk(|directory| directory.copy_link(Link::Current, Link::Signalled))
                        .await,
                );
                progress.clear(Step::RollBack);
            }
            Delivered::Yes | Delivered::No => {}
            Delivered::Harmful(harm) => {
                roll_back(supply, delivery, progress, harm).await;
                break;
            }
        }
        if !has_written {
            break;
        }
    }
    pause
}

async fn roll_back(supply: &mut Supply, delivery: &mut Delivery, progress: &Progress, harm: Error) {
    progress.check::<()>(Step::Verify, Err(harm.clone()));
    let Some(restored) = progress.check(Step::RollBack, supply.roll_back().await) else { return };
    progress.on_disk(&restored.leaf, Some(restored.due().into()));
    progress.done(Step::RollBack, format_args!("put serial {} back", restored.leaf.serial()));
    delivery.start_over();
    delivery.signal_at_once(progress).await;
    // The old set serves again, but the renewal has failed until a new one is written.
    progress.check::<()>(Step::Write, Err(harm.within("the latest set was taken back")));
}

/// Delivers the files of another writer. `told` is what the process was last told of.
async fn follow(
    keys: &Keyloader,
    told: &mut Option<Keyloader>,
    delivery: &mut Delivery,
    progress: &Progress,
) -> Duration {
    // A process must never be told to read files that are torn.
    let Some(files) = progress.check(Step::Write, keys.up_to_date().await.map_err(Error::from))
    else {
        return MIN_PAUSE;
    };
    progress.clear(Step::Write);
    if let Some(leaf) = files.leaf() {
        progress.on_disk(leaf, None);
    }
    let new = Keyloader::fixed("renew", files.copy());
    let is_untold = told.as_ref().is_none_or(|told| !told.current().same_content(&files));
    match delivery.deliver(&Change { new: &new, old: told.as_ref(), is_untold }, progress).await {
        Delivered::Yes => *told = Some(new),
        Delivered::No => {}
        Delivered::Harmful(harm) => {
            let why = format!("{harm}. These files are not ours to put back");
            progress.check::<()>(Step::Verify, Err(Error::new(ErrorKind::Unconfirmed, why)));
        }
    }
    poll_interval(None)
}

const MIN_PAUSE: Duration = Duration::from_millis(500);

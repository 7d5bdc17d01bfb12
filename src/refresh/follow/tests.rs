use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::watch;

use super::*;

/// Its second content counts as expired while the clock is ahead.
struct Dated {
    is_rewritten: AtomicBool,
    is_clock_ahead: AtomicBool,
    has_second: watch::Sender<bool>,
}

impl Followed for Dated {
    type Content = bool;

    fn subject(&self) -> String {
        "it".into()
    }

    fn inputs(&self) -> Vec<Vec<PathBuf>> {
        vec![Vec::new()]
    }

    fn read(&self, _: usize) -> Result<bool, Finding> {
        Ok(self.is_rewritten.load(SeqCst))
    }

    fn apply(&self, snapshot: &Snapshot<'_, bool>) -> Result<Reload, Faults> {
        let is_second = snapshot.only_content()? == Some(&true);
        if is_second && self.is_clock_ahead.load(SeqCst) {
            return Err(Finding::critical(Fault::Expired, "it has expired", "renew it").into());
        }
        self.has_second.send_replace(is_second);
        Ok(Reload::Changed)
    }

    fn record(&self) -> Option<&HealthRecord> {
        None
    }
}

#[tokio::test]
async fn files_that_were_refused_as_expired_go_in_once_the_clock_is_corrected() {
    let (has_second, mut taken) = watch::channel(false);
    let target =
        Arc::new(Dated { is_rewritten: false.into(), is_clock_ahead: true.into(), has_second });
    let reloader = Follower::start(target.clone(), FollowOptions::default()).await.unwrap();
    target.is_rewritten.store(true, SeqCst);
    assert_eq!(reloader.reload("it").await.unwrap_err().fault(), Fault::Expired);
    target.is_clock_ahead.store(false, SeqCst);
    let taken = taken.wait_for(|has_second| *has_second);
    tokio::time::timeout(Duration::from_secs(20), taken).await.unwrap().unwrap();
}

//! The issuers of each mount, as they were listed last. One poll serves all certificates of a mount.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::vault::mount::IssuerList;
use crate::hashicorp::vault::signing::PkiRole;
use crate::util::sync::lock;

#[derive(Default)]
pub(super) struct Mounts(Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<Option<Listed>>>>>);

struct Listed {
    asked_at: Instant,
    list: IssuerList,
}

impl Mounts {
    /// With no `max_age`, everything is read now.
    pub(super) async fn issuers(&self, pki: &PkiRole, max_age: Option<Duration>) -> IssuerList {
        let wanted_at = Instant::now();
        let mount = lock(&self.0).entry(pki.mount.clone()).or_default().clone();
        let mut last = mount.lock().await;
        let is_recent = |last: &&Listed| match max_age {
            Some(max_age) => last.asked_at + max_age > wanted_at,
            // A failure may have been for want of files that have just been written.
            None => last.list.error.is_none() && last.asked_at + SAME_MOMENT > wanted_at,
        };
        if let Some(last) = last.as_ref().filter(is_recent) {
            return last.list.clone();
        }
        let asked_at = Instant::now();
        let known =
            last.as_ref().filter(|_| max_age.is_some()).map_or(&[][..], |it| &it.list.issuers);
        let list = in_time(async { Ok(pki.issuers(known).await) }).await;
        let list =
            list.unwrap_or_else(|error| IssuerList { issuers: Vec::new(), error: Some(error) });
        *last = Some(Listed { asked_at, list: list.clone() });
        list
    }
}

pub(super) async fn in_time<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let late = |_| Error::new(ErrorKind::TimedOut, "Vault has not answered a poll in 10 s");
    timeout(POLL_TIMEOUT, call).await.map_err(late)?
}

const POLL_TIMEOUT: Duration = Duration::from_secs(10);
/// The loops of one process start together, and hear SIGHUP together.
const SAME_MOMENT: Duration = Duration::from_millis(20);

//! Requests to look at a source again, from the program or by SIGHUP.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use futures_core::Stream;
use signal_hook_tokio::Signals;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, watch};

use crate::error::finding::{Fault, Finding, LoadError};
use crate::util::sync::lock;

/// What a reload that worked has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reload {
    /// New content is in use.
    Changed,
    /// The content is the same as before.
    Unchanged,
}

pub(crate) type Outcome = Result<Reload, LoadError>;

/// Asks the task behind a keyloader or a token to look again. The task ends with the last clone.
#[derive(Clone, Debug)]
pub(crate) struct Reloader {
    /// Holds one request, which everyone shares who asks before the task takes it up.
    queue: mpsc::Sender<watch::Sender<Option<Outcome>>>,
    queued: Arc<Mutex<watch::Receiver<Option<Outcome>>>>,
}

impl Reloader {
    pub(crate) fn channel() -> (Self, Requests) {
        let (queue, receiver) = mpsc::channel(1);
        let queued = Arc::new(Mutex::new(watch::channel(None).1));
        (Self { queue, queued }, Requests { queue: receiver, hangups: None })
    }

    /// A channel on which SIGHUP is a request too, if `sighup` says so.
    pub(crate) fn with_sighup(sighup: bool) -> Result<(Self, Requests), Finding> {
        let (reloader, mut requests) = Self::channel();
        if sighup {
            let signals =
                Signals::new([rustix::process::Signal::HUP.as_raw()]).map_err(|error| {
                    let cause = format!("cannot handle SIGHUP: {error}");
                    Finding::critical(Fault::Setting, cause, "raise the limit on open files")
                })?;
            requests.hangups = Some(signals);
        }
        Ok((reloader, requests))
    }

    /// Waits for a look that begins after this call.
    pub(crate) async fn reload(&self, subject: &str) -> Outcome {
        if let Some(mut reply) = self.ask()
            && let Ok(outcome) = reply.wait_for(Option::is_some).await
            && let Some(outcome) = &*outcome
        {
            return outcome.clone();
        }
        Err(task_stopped(subject))
    }

    fn ask(&self) -> Option<watch::Receiver<Option<Outcome>>> {
        let mut queued = lock(&self.queued);
        let (request, reply) = watch::channel(None);
        match self.queue.try_send(request) {
            Ok(()) => *queued = reply,
            Err(TrySendError::Full(_)) => {}
            Err(TrySendError::Closed(_)) => return None,
        }
        Some(queued.clone())
    }
}

pub(super) fn task_stopped(subject: &str) -> LoadError {
    let cause = "its reload task has stopped, so it is no longer kept current";
    let fix = "keep the Tokio runtime that started it running, or start a keyloader with `start_on_thread`";
    LoadError::new(subject, Finding::critical(Fault::Setting, cause, fix))
}

/// The task's end of a [`Reloader`].
pub(crate) struct Requests {
    queue: mpsc::Receiver<watch::Sender<Option<Outcome>>>,
    hangups: Option<Signals>,
}

pub(crate) enum Request {
    /// The program has asked, and waits for the outcome.
    Reload(watch::Sender<Option<Outcome>>),
    Hangup,
}

impl Requests {
    /// `None` once the last reloader is gone. Cancel safe.
    pub(crate) async fn next(&mut self) -> Option<Request> {
        let hangup = async {
            let mut hangups = Pin::new(self.hangups.as_mut()?);
            poll_fn(|cx| hangups.as_mut().poll_next(cx)).await
        };
        tokio::select! {
            biased;
            request = self.queue.recv() => request.map(Request::Reload),
            Some(_) = hangup => Some(Request::Hangup),
        }
    }

    pub(super) fn has_reloaders(&self) -> bool {
        !self.queue.is_closed()
    }

    /// The program's request, if one is waiting.
    pub(crate) fn try_next(&mut self) -> Option<Request> {
        self.queue.try_recv().ok().map(Request::Reload)
    }
}

impl Request {
    pub(crate) fn answer(self, outcome: Outcome) {
        if let Self::Reload(reply) = self {
            reply.send_replace(Some(outcome));
        }
    }
}

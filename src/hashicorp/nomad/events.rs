//! Nomad's event stream.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rmpv::Value;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

use super::channel::Channel;
use super::client::Nomad;
use super::connection::{Mode, Rpc, dial};
use super::event_history::History;
use super::event_types::EventBatch;
use super::request::{Acknowledgement, Fields, MAX_HEADER_BYTES, server_error};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::watch::{Watch, WatchPace};
use crate::hashicorp::wire::{record, undecodable};
use crate::identity::generation::Generation;
use crate::net::pool::Checkout;
use crate::net::retry::Call;
use crate::net::silence::WatchedTcp;
use crate::tls::stream::ClientStream;
use crate::token::value::Secret;

impl Nomad {
    /// Begins a subscription to the events of the client's namespace.
    pub fn events(&self) -> Subscription {
        Subscription { nomad: self.clone(), topics: BTreeMap::new(), start: 0 }
    }
}

/// Which events to stream.
#[derive(Clone, Debug)]
#[must_use = "a subscription does nothing until it is watched"]
pub struct Subscription {
    nomad: Nomad,
    topics: BTreeMap<String, Vec<String>>,
    start: u64,
}

impl Subscription {
    /// Adds a topic such as `Job`, for one key or for `*`. With no topic, all are sent, which
    /// needs a management token.
    pub fn topic(mut self, topic: &str, key: &str) -> Self {
        self.topics.entry(topic.into()).or_default().push(key.into());
        self
    }

    /// Leaves out events before `index`. Default: all that the server still has.
    ///
    /// If the server no longer has an event of these topics from `index` or before, later ones may
    /// be missing too, and the [watch](Self::watch) says so first.
    pub fn starting_at(self, index: u64) -> Self {
        Self { start: index, ..self }
    }

    /// Streams the events in order, each once. After a rotation or a lost connection it resumes
    /// where it was.
    ///
    /// An error of the kind [`Unconfirmed`](ErrorKind::Unconfirmed) means that the state may have
    /// changed with no event. Read the state anew; the stream goes on. It comes when a snapshot is
    /// restored, and when events may be missing after an interruption: a server keeps only its
    /// latest ones (`event_buffer_size`, by default 100), and no longer has the last that we got.
    pub fn watch(self) -> Watch<EventBatch> {
        let reader = Reader {
            pace: WatchPace::new(self.nomad.servers.keys()),
            history: History::starting_at(self.start),
            subscription: self,
            feed: None,
            retired_feed: None,
            continuity: Continuity::NotStarted,
            held_back: None,
        };
        Watch::from_steps(reader, |mut reader| async move {
            let item = reader.next().await.inspect_err(|_| reader.pace.failed());
            (item, reader)
        })
    }

    async fn read_until_rotation(&self, feed: &mut Feed, until: Instant) -> Reading {
        let generation = feed.generation.clone();
        let keep_until = feed.opened + MIN_FEED_LIFE;
        let rotated = async {
            self.nomad.servers.keys().store().retired(&generation).await;
            sleep_until(keep_until).await;
        };
        tokio::select! {
            biased;
            () = rotated => Reading::Rotated,
            read = timeout_at(until, feed.read()) => match read {
                Ok(Ok(batch)) => Reading::Batch(batch),
                Ok(Err(error)) => Reading::Failed(error),
                Err(_) => Reading::Silence,
            },
        }
    }

    async fn subscribe(&self, index: u64) -> Result<(Feed, EventBatch), Error> {
        let nomad = &self.nomad;
        let attempt = |secret: Option<Secret>| {
            let open = move |checkout, _| self.open(checkout, index, secret.clone());
            nomad.servers.run(Call::READ, ("RPC", "Event.Stream"), open)
        };
        let outcome = nomad.authorized(nomad.token.as_ref(), attempt).await;
        outcome.map_err(|error| error.in_call(METHOD))
    }

    /// A stream takes a connection of its own, so the checkout only picks the server.
    async fn open(
        &self,
        checkout: Checkout<Rpc>,
        index: u64,
        secret: Option<Secret>,
    ) -> Result<(Feed, EventBatch), Error> {
        let servers = &self.nomad.servers;
        let dialer = checkout.dialer().clone();
        drop(checkout);
        let tls = dial(&dialer, Mode::Streaming).await?;
        let generation = tls.generation().clone();
        let mut channel = Channel::new(tls.compat());
        let keys = |keys: &[String]| keys.iter().map(String::as_str).collect::<Value>();
        let mut topics: Vec<_> =
            self.topics.iter().map(|(topic, list)| (topic.as_str().into(), keys(list))).collect();
        if topics.is_empty() {
            topics.push(("*".into(), keys(&["*".into()])));
        }
        let fields = Fields::default().with("Topics", Value::Map(topics)).with("Index", index);
        channel
            .send(
                &fields.encode(
                    &[("Method", METHOD.into())],
                    &self.nomad.scope.common(secret.as_ref()),
                ),
            )
            .await?;
        let Acknowledgement { error } = channel.receive(MAX_HEADER_BYTES).await?;
        if !error.is_empty() {
            return Err(server_error(METHOD, &error, secret.as_ref()));
        }
        let limit = servers.options().max_reply_bytes;
        let opened = Instant::now();
        let mut feed = Feed { channel, generation, opened, limit, secret, ended_by_server: false };
        // The token is judged only now: a heartbeat or an error comes at once.
        let first = feed.read().await?;
        Ok((feed, first))
    }
}

/// A running subscription.
struct Reader {
    subscription: Subscription,
    pace: WatchPace,
    history: History,
    feed: Option<Feed>,
    /// The feed that a rotation has ended, until its successor is open.
    retired_feed: Option<Feed>,
    continuity: Continuity,
    /// Follows the error that announces it.
    held_back: Option<EventBatch>,
}

/// Whether the present feed goes on where the one before it ended.
///
/// A server that has dropped the index that we ask for starts at its oldest, and says nothing.
/// Indexes are not consecutive, so they show no gap either. But it drops its oldest events first,
/// so if it repeats one that we have, it has all the later ones.
#[derive(Clone, Copy, PartialEq)]
enum Continuity {
    NotStarted,
    /// Nothing is missing, or the user has been told.
    Settled,
    AwaitsRepeat,
}

enum Reading {
    Batch(EventBatch),
    Failed(Error),
    Rotated,
    Silence,
}

impl Reader {
    async fn next(&mut self) -> Result<EventBatch, Error> {
        if let Some(batch) = self.held_back.take() {
            return Ok(batch);
        }
        let mut died_young = false;
        loop {
            let Some(mut batch) = self.receive(&mut died_young).await? else { continue };
            let reached = self.history.position();
            if self.history.has_repeat(&batch) {
                self.continuity = Continuity::Settled;
            }
            self.history.keep_new(&mut batch);
            // Heartbeats are empty too.
            if batch.events.is_empty() {
                continue;
            }
            self.pace.succeeded();
            let error = if batch.index < reached {
                let index = batch.index;
                possible_gap(&format!("the events have gone back from index {reached} to {index}"))
            } else if self.continuity == Continuity::AwaitsRepeat {
                possible_overflow(reached)
            } else {
                return Ok(batch);
            };
            self.continuity = Continuity::Settled;
            self.held_back = Some(batch);
            return Err(error);
        }
    }

    /// The next batch from the server, or `None` if the connection is to be replaced.
    async fn receive(&mut self, died_young: &mut bool) -> Result<Option<EventBatch>, Error> {
        let Some(mut feed) = self.feed.take() else {
            return self.open_feed().await.map(Some);
        };
        let awaits_repeat = self.continuity == Continuity::AwaitsRepeat;
        let until =
            if awaits_repeat { feed.opened + REPEAT_WAIT } else { Instant::now() + MAX_SILENCE };
        let error = match self.subscription.read_until_rotation(&mut feed, until).await {
            Reading::Batch(batch) => {
                self.feed = Some(feed);
                return Ok(Some(batch));
            }
            Reading::Failed(error) => error,
            Reading::Rotated => {
                self.retired_feed = Some(feed);
                return Ok(None);
            }
            // The server may have dropped every event of our topics, so none need follow the gap.
            Reading::Silence if awaits_repeat => {
                self.feed = Some(feed);
                self.continuity = Continuity::Settled;
                return Err(possible_overflow(self.history.position()));
            }
            Reading::Silence => return Ok(None),
        };
        match error.kind() {
            // Subscribing again would only meet the same event.
            ErrorKind::InvalidReply | ErrorKind::ReplyTooLarge => Err(error),
            // A server also ends a stream whose token is gone, and that loses nothing.
            ErrorKind::Unavailable if feed.ended_by_server && self.has_same_token_as(&feed) => {
                Err(possible_gap(&format!("the server ended the stream ({error})")))
            }
            // A server that accepts and then drops us again and again must be heard of.
            _ if feed.opened.elapsed() < MIN_FEED_LIFE && std::mem::replace(died_young, true) => {
                Err(error)
            }
            _ => Ok(None),
        }
    }

    /// Subscribes at the present position, and returns the first batch.
    async fn open_feed(&mut self) -> Result<EventBatch, Error> {
        let retired_feed = self.retired_feed.take();
        self.pace.wait().await;
        let (feed, first) = self.subscription.subscribe(self.history.resume_index()).await?;
        // The two feeds overlap, so if the old one has nothing more, nothing fell between them.
        let is_seamless = match retired_feed {
            Some(retired) => retired.stays_idle().await,
            None => false,
        };
        self.continuity = match self.continuity {
            Continuity::NotStarted if self.subscription.start == 0 => Continuity::Settled,
            Continuity::Settled if is_seamless => Continuity::Settled,
            Continuity::NotStarted | Continuity::Settled | Continuity::AwaitsRepeat => {
                Continuity::AwaitsRepeat
            }
        };
        self.history.expect_repeats();
        self.feed = Some(feed);
        Ok(first)
    }

    fn has_same_token_as(&self, feed: &Feed) -> bool {
        match (&self.subscription.nomad.token, &feed.secret) {
            (Some(token), Some(sent)) => Arc::ptr_eq(&token.secret(), sent),
            _ => true,
        }
    }
}

fn possible_gap(cause: &str) -> Error {
    let message = format!(
        "{cause}, so the state may have changed with no event, as when a snapshot is restored. \
         Fix: read the state anew; the stream goes on"
    );
    Error::new(ErrorKind::Unconfirmed, message)
}

fn possible_overflow(index: u64) -> Error {
    let message = format!(
        "events may be missing after index {index}: the server keeps only its latest events \
         (event_buffer_size), and has none that old. Fix: read the state anew; the stream goes on"
    );
    Error::new(ErrorKind::Unconfirmed, message)
}

struct Feed {
    channel: Channel<Compat<ClientStream<WatchedTcp>>>,
    generation: Arc<Generation>,
    opened: Instant,
    limit: usize,
    secret: Option<Secret>,
    ended_by_server: bool,
}

impl Feed {
    /// Whether it stays open for a moment, and brings nothing but heartbeats.
    async fn stays_idle(mut self) -> bool {
        let heartbeats =
            async { while self.read().await.is_ok_and(|batch| batch.events.is_empty()) {} };
        timeout(OVERLAP, heartbeats).await.is_err()
    }

    async fn read(&mut self) -> Result<EventBatch, Error> {
        let frame: Frame = self.channel.receive(self.limit).await?;
        self.ended_by_server = frame.error.is_some();
        match frame.error {
            Some(failure) => Err(server_error(METHOD, &failure.message, self.secret.as_ref())),
            None => serde_json::from_str(&frame.event.json).map_err(undecodable),
        }
    }
}

record! {
    struct Frame {
        "Error" error: Option<StreamError>,
        "Event" event: Data,
    }

    struct StreamError {
        "Message" message: String,
    }

    struct Data {
        "Data" json: String,
    }
}

const METHOD: &str = "Event.Stream";
/// Heartbeats come every 30 s.
const MAX_SILENCE: Duration = Duration::from_secs(45);
/// A server sends what it has buffered at once.
const REPEAT_WAIT: Duration = Duration::from_secs(2);
/// Time for an event that is on its way on a retired feed to arrive.
const OVERLAP: Duration = Duration::from_millis(250);
/// Rapid rotations must not keep a stream from ever delivering.
const MIN_FEED_LIFE: Duration = Duration::from_millis(500);

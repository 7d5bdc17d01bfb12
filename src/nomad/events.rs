//! Nomad's event stream.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use rmpv::Value;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

use super::Nomad;
use super::channel::Channel;
use super::connection::Mode;
use super::request::{Acknowledgement, Fields, MAX_HEADER_BYTES, server_error};
use crate::net::{Call, Checkout};
use crate::tls::ClientStream;
use crate::token::Secret;
use crate::watch::Pace;
use crate::wire::{record, undecodable};
use crate::{Error, ErrorKind, Watch};

impl Nomad {
    /// Begins a subscription to the events of the client's namespace.
    pub fn events(&self) -> Subscription {
        Subscription { nomad: self.clone(), topics: BTreeMap::new(), next_index: 0 }
    }
}

/// Which events to stream.
#[derive(Clone, Debug)]
#[must_use = "a subscription does nothing until it is watched"]
pub struct Subscription {
    nomad: Nomad,
    topics: BTreeMap<String, Vec<String>>,
    next_index: u64,
}

impl Subscription {
    /// Adds a topic such as `Job`, for one key or for `*`. With no topic, all are sent, which
    /// needs a management token.
    pub fn topic(mut self, topic: &str, key: &str) -> Self {
        self.topics.entry(topic.into()).or_default().push(key.into());
        self
    }

    /// Leaves out events before `index`. Default: all that the server still has.
    pub fn starting_at(self, index: u64) -> Self {
        Self { next_index: index, ..self }
    }

    /// Streams the events in order, each once. After a rotation or a lost connection it resumes
    /// from its index.
    ///
    /// A server keeps only its latest events (`event_buffer_size`, by default 100), and does not
    /// say when it has dropped some. After a long outage, read the state anew.
    pub fn watch(self) -> Watch<EventBatch> {
        let state = (Pace::new(self.nomad.servers.keys()), self, None);
        Watch::from_steps(state, |(mut pace, mut subscription, mut feed)| async move {
            let item = subscription.next(&mut feed, &mut pace).await.inspect_err(|_| pace.failed());
            (item, (pace, subscription, feed))
        })
    }

    async fn next(
        &mut self,
        slot: &mut Option<Feed>,
        pace: &mut Pace,
    ) -> Result<EventBatch, Error> {
        let mut died_young = false;
        loop {
            let (feed, batch) = match slot.take() {
                Some(mut feed) => match self.read_until_rotation(&mut feed).await {
                    Some(Ok(batch)) => (feed, batch),
                    // Subscribing again would only meet the same event.
                    Some(Err(error))
                        if matches!(
                            error.kind(),
                            ErrorKind::InvalidReply | ErrorKind::ReplyTooLarge
                        ) =>
                    {
                        return Err(error);
                    }
                    // A server that accepts and then drops us again and again must be heard of.
                    Some(Err(error))
                        if feed.opened.elapsed() < MIN_FEED_LIFE
                            && std::mem::replace(&mut died_young, true) =>
                    {
                        return Err(error);
                    }
                    _ => continue,
                },
                None => {
                    pace.wait().await;
                    self.subscribe().await?
                }
            };
            *slot = Some(feed);
            // Heartbeats are empty, and a server that has nothing newer repeats its last batch.
            if !batch.events.is_empty() && batch.index >= self.next_index {
                pace.succeeded();
                self.next_index = batch.index.saturating_add(1);
                return Ok(batch);
            }
        }
    }

    async fn read_until_rotation(&self, feed: &mut Feed) -> Option<Result<EventBatch, Error>> {
        let (generation, keep_until) = (feed.generation, feed.opened + MIN_FEED_LIFE);
        let rotated = async {
            self.nomad.servers.keys().store().superseded(generation).await;
            sleep_until(keep_until).await;
        };
        tokio::select! {
            biased;
            () = rotated => None,
            batch = timeout(MAX_SILENCE, feed.read()) => batch.ok(),
        }
    }

    async fn subscribe(&self) -> Result<(Feed, EventBatch), Error> {
        let nomad = &self.nomad;
        let attempt = |secret: Option<Secret>| {
            nomad.servers.run(Call::READ, move |checkout, _| self.open(checkout, secret.clone()))
        };
        nomad.authorized(nomad.token.as_ref(), attempt).await
    }

    /// A stream takes a connection of its own, so the checkout only picks the server.
    async fn open(
        &self,
        checkout: Checkout<super::connection::Rpc>,
        secret: Option<Secret>,
    ) -> Result<(Feed, EventBatch), Error> {
        let (servers, address) = (&self.nomad.servers, checkout.address().clone());
        drop(checkout);
        let tls = servers.protocol().dial(&address, servers.options(), Mode::Streaming).await?;
        let generation = tls.generation().number();
        let mut channel = Channel::new(tls.compat());
        let keys = |keys: &[String]| keys.iter().map(String::as_str).collect::<Value>();
        let mut topics: Vec<_> =
            self.topics.iter().map(|(topic, list)| (topic.as_str().into(), keys(list))).collect();
        if topics.is_empty() {
            topics.push(("*".into(), keys(&["*".into()])));
        }
        let fields =
            Fields::default().with("Topics", Value::Map(topics)).with("Index", self.next_index);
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
        let mut feed = Feed { channel, generation, opened: Instant::now(), limit, secret };
        // The token is judged only now: a heartbeat or an error comes at once.
        let first = feed.read().await?;
        Ok((feed, first))
    }
}

struct Feed {
    channel: Channel<Compat<ClientStream<TcpStream>>>,
    generation: u64,
    opened: Instant,
    limit: usize,
    secret: Option<Secret>,
}

impl Feed {
    async fn read(&mut self) -> Result<EventBatch, Error> {
        let frame: Frame = self.channel.receive(self.limit).await?;
        match frame.error {
            Some(failure) => Err(server_error(METHOD, &failure.message, self.secret.as_ref())),
            None => serde_json::from_str(&frame.event.json).map_err(undecodable),
        }
    }
}

record! {
    /// The events of one Raft index.
    #[derive(Debug)]
    pub struct EventBatch {
        /// The index. To resume in another process, start at the next.
        "Index" index: u64,
        /// The events.
        "Events" events: Vec<Event>,
    }

    /// One change. `Debug` leaves out the payload, which may hold secrets.
    pub struct Event {
        /// Such as `Job`.
        "Topic" topic: String,
        /// Such as `JobRegistered`.
        "Type" kind: String,
        /// The ID of what changed.
        "Key" key: String,
        /// Its namespace.
        "Namespace" namespace: String,
        /// The object after the change.
        "Payload" payload: serde_json::Value,
    }

    struct Frame {
        "Error" error: Option<Failure>,
        "Event" event: Data,
    }

    struct Failure {
        "Message" message: String,
    }

    struct Data {
        "Data" json: String,
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("topic", &self.topic)
            .field("kind", &self.kind)
            .field("key", &self.key)
            .finish_non_exhaustive()
    }
}

const METHOD: &str = "Event.Stream";
/// Heartbeats come every 30 s.
const MAX_SILENCE: Duration = Duration::from_secs(45);
/// Rapid rotations must not keep a stream from ever delivering.
const MIN_FEED_LIFE: Duration = Duration::from_millis(500);

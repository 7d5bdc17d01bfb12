//! What the event stream yields.

use std::fmt;

use crate::hashicorp::wire::record;

record! {
    /// Events of one Raft index. An index can have several batches.
    #[derive(Debug)]
    pub struct EventBatch {
        /// The index. To resume in another process, start at this same index, and expect repeats.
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

//! What a subscription has delivered, so that it can resume without a gap or a repeat.
//!
//! One Raft index can have several batches, so a subscription resumes at the last index that it
//! saw, not at the next. The server then repeats some events, which are left out here.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use super::event_types::{Event, EventBatch};

pub(super) struct History {
    /// The index that the user asked to start at. It counts until the first delivery.
    start: u64,
    /// The latest deliveries, oldest first.
    delivered: VecDeque<EventId>,
    /// How often the present connection may still repeat each of them.
    repeats: HashMap<EventId, usize>,
}

/// An event's index, and a hash of what it is about.
type EventId = (u64, u64);

impl History {
    pub(super) fn starting_at(start: u64) -> Self {
        Self { start, delivered: VecDeque::new(), repeats: HashMap::new() }
    }

    /// The index to ask a server for. Before the first delivery that is all that it has, since only
    /// an event from before the start shows that it has dropped none since.
    pub(super) fn resume_index(&self) -> u64 {
        self.delivered.back().map_or(0, |(index, _)| *index)
    }

    /// The index up to which the user knows the events.
    pub(super) fn position(&self) -> u64 {
        self.delivered.back().map_or(self.start, |(index, _)| *index)
    }

    /// A new connection begins, and may repeat anything.
    pub(super) fn expect_repeats(&mut self) {
        self.repeats.clear();
        for id in &self.delivered {
            *self.repeats.entry(*id).or_default() += 1;
        }
    }

    /// Whether `batch` holds an event that was delivered on an earlier connection, or before the start.
    pub(super) fn has_repeat(&self, batch: &EventBatch) -> bool {
        if self.delivered.is_empty() {
            return !batch.events.is_empty() && batch.index <= self.start;
        }
        batch.events.iter().any(|event| self.repeats.contains_key(&id(batch.index, event)))
    }

    /// Removes from `batch` what was delivered before, and records the rest as delivered.
    pub(super) fn keep_new(&mut self, batch: &mut EventBatch) {
        let index = batch.index;
        if self.delivered.is_empty() && index < self.start {
            batch.events.clear();
        }
        batch.events.retain(|event| match self.repeats.get_mut(&id(index, event)) {
            Some(count @ 1..) => {
                *count -= 1;
                false
            }
            _ => true,
        });
        if batch.events.is_empty() {
            return;
        }
        if index < self.position() {
            // The cluster has gone back in time, and will use our indexes for other events.
            self.delivered.retain(|(known, _)| *known < index);
            self.repeats.clear();
        }
        self.delivered.extend(batch.events.iter().map(|event| id(index, event)));
        while self.delivered.len() > REMEMBERED
            && self.delivered.front().is_some_and(|(oldest, _)| *oldest != index)
        {
            self.delivered.pop_front();
        }
    }
}

fn id(index: u64, event: &Event) -> EventId {
    let mut hasher = DefaultHasher::new();
    (&event.topic, &event.kind, &event.namespace, &event.key).hash(&mut hasher);
    (index, hasher.finish())
}

/// Enough for a server that lags behind the last one. All of the latest index is kept besides.
const REMEMBERED: usize = 1024;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each letter is the key of one event. Returns those that are delivered.
    fn offer(history: &mut History, index: u64, keys: &str) -> String {
        let events: Vec<_> = keys.chars().map(|key| json!({"Key": key})).collect();
        let mut batch = serde_json::from_value(json!({"Index": index, "Events": events})).unwrap();
        history.keep_new(&mut batch);
        batch.events.into_iter().map(|event| event.key).collect()
    }

    #[test]
    fn a_connection_that_ends_within_an_index_loses_nothing() {
        let mut history = History::starting_at(7);
        assert_eq!(offer(&mut history, 6, "x"), "");
        assert_eq!(offer(&mut history, 7, "a"), "a");
        assert_eq!(offer(&mut history, 7, "a"), "a");
        history.expect_repeats();
        assert_eq!(history.position(), 7);
        assert_eq!(offer(&mut history, 7, "aa"), "");
        assert_eq!(offer(&mut history, 7, "ab"), "ab");
    }

    #[test]
    fn a_lagging_server_repeats_nothing_and_a_restored_one_hides_nothing() {
        let mut history = History::starting_at(0);
        for (index, key) in [(7, "a"), (8, "b"), (9, "c")] {
            offer(&mut history, index, key);
        }
        history.expect_repeats();
        assert_eq!(offer(&mut history, 8, "b") + &offer(&mut history, 9, "c"), "");
        history.expect_repeats();
        assert_eq!(offer(&mut history, 3, "x") + &offer(&mut history, 9, "c"), "xc");
    }
}

//! Bounds the memory that replies hold while their clients do not read, for the whole process.
//!
//! When they hold a third of the budget, new requests take connections with a smaller window.
//! Beyond the whole budget, the clients that have read nothing for longest are cut off.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use crate::error::call::Error;
use crate::http::response_body::ResponseBody;
use crate::http::window::IS_MEMORY_SHORT;
use crate::proxy::ingress::limits::ConnectionPermit;
use crate::util::sync::lock;
use crate::util::throttle::Throttle;

/// An upstream's reply.
pub(crate) struct Download {
    body: ResponseBody,
    /// The client of an inbound route, whose socket does not show that one stream has stalled. It
    /// counts as stalled from each frame until the next one is asked for.
    inbound: Option<ConnectionPermit>,
    stall: Option<Stall>,
    bytes: usize,
    frames: usize,
}

impl Download {
    pub(super) fn new(body: ResponseBody, inbound: Option<ConnectionPermit>) -> Self {
        Self { body, inbound, stall: None, bytes: 0, frames: 0 }
    }

    /// What it comes to hold if its client stalls now.
    pub(crate) fn most_held(&self) -> usize {
        let Some(window) = self.body.window() else { return HELD_OVER_HTTP1 };
        let left = self.body.size_hint().upper().map_or(window, |left| window.min(left as usize));
        let frame = self.bytes.checked_div(self.frames).unwrap_or(window).max(1);
        let on_its_way_out = window.min(MAX_ON_ITS_WAY_OUT);
        let held = left + left / frame * HELD_BY_A_FRAME + on_its_way_out + HELD_BY_A_REQUEST;
        // A guess from a few tiny frames must not cut off all other clients.
        held.min(BUDGET / 8)
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        self.stall = None;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(Ok(frame)) = &frame
            && let Some(data) = frame.data_ref()
        {
            self.bytes = self.bytes.saturating_add(data.len());
            self.frames = self.frames.saturating_add(1);
            if let Some(client) = self.inbound.as_ref().filter(|_| !self.body.is_end_stream()) {
                self.stall = Some(Stall::begin(self.most_held(), client.clone()));
            }
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A place in the ledger, until it is dropped.
pub(crate) struct Stall(u64);

struct Ledger {
    /// The bytes and the client of each stall, oldest first.
    stalls: BTreeMap<u64, (usize, ConnectionPermit)>,
    total: usize,
    next_number: u64,
}

static LEDGER: Mutex<Ledger> =
    Mutex::new(Ledger { stalls: BTreeMap::new(), total: 0, next_number: 0 });

impl Stall {
    pub(crate) fn begin(bytes: usize, client: ConnectionPermit) -> Self {
        let mut ledger = lock(&LEDGER);
        let mut victims = Vec::new();
        ledger.total += bytes;
        while ledger.total > BUDGET
            && let Some((_, (held, victim))) = ledger.stalls.pop_first()
        {
            ledger.total -= held;
            victims.push(victim);
        }
        let number = ledger.next_number;
        ledger.next_number += 1;
        ledger.stalls.insert(number, (bytes, client));
        if ledger.total > BUDGET / 3 {
            IS_MEMORY_SHORT.store(true, Relaxed);
        }
        drop(ledger);
        for victim in victims {
            cut_off(&victim);
        }
        Self(number)
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        let mut ledger = lock(&LEDGER);
        if let Some((held, _)) = ledger.stalls.remove(&self.0) {
            ledger.total -= held;
        }
        // Well below the other mark, since each change costs a handshake.
        if ledger.total < BUDGET / 6 {
            IS_MEMORY_SHORT.store(false, Relaxed);
        }
    }
}

fn cut_off(client: &ConnectionPermit) {
    static WARNINGS: LazyLock<Throttle> = LazyLock::new(|| Throttle::seconds(5));
    client.cut();
    if WARNINGS.allows() {
        tracing::warn!(
            route = client.route(),
            "replies that nobody reads hold {} MiB, so the clients that have read nothing for \
             longest are cut off. Fix: find out why they have stopped",
            BUDGET >> 20
        );
    }
}

/// With the rest of the process, this fits in the 128 MiB of the files in `deploy/`.
const BUDGET: usize = 80 << 20;
/// hyper's buffer towards the client, and the frame that has filled it.
const MAX_ON_ITS_WAY_OUT: usize = 80 << 10;
// These three are measured.
const HELD_BY_A_FRAME: usize = 300;
const HELD_BY_A_REQUEST: usize = 32 << 10;
const HELD_OVER_HTTP1: usize = 108 << 10;

//! Bodies that tell a local client's connection how they have ended.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::Either;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::local_io::{LocalIo, Phase};
use crate::proxy::egress::forward::ReplyBody;

/// A request's body, which tells the connection when it has been read to its end.
pub(super) struct ReadBody {
    pub(super) body: Incoming,
    pub(super) io: Option<LocalIo>,
    pub(super) number: u32,
}

impl Body for ReadBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let has_ended =
            frame.as_ref().is_none_or(|frame| frame.is_ok() && self.body.is_end_stream());
        if let Some(io) = self.io.take_if(|_| has_ended) {
            let request = &mut io.lock().request;
            // An upload can outlast its response, and so meet the next request.
            request.has_unread_body &= request.number != self.number;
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

/// A response's body, which tells the connection how it ended.
pub(super) struct TrackedBody {
    pub(super) body: ReplyBody,
    pub(super) has_trailers: bool,
    /// hyper has begun to send it, and has not reached its end.
    pub(super) unfinished: bool,
    pub(super) io: LocalIo,
}

impl Body for TrackedBody {
    type Data = Bytes;
    type Error = <ReplyBody as Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        self.unfinished = true;
        // hyper would go on filling its buffer for a client that has stalled.
        if self.io.lock().is_full() {
            return Poll::Pending;
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Either::Left(download) = &self.body
            && !download.is_end_stream()
        {
            self.io.lock().held_in_a_stall = download.most_held();
        }
        self.unfinished = match &frame {
            Some(Ok(frame)) => !frame.is_trailers() && !self.body.is_end_stream(),
            Some(Err(_)) => true,
            None => false,
        };
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    /// HTTP/1.1 has trailers only after chunks, which hyper uses when it knows no length.
    fn size_hint(&self) -> SizeHint {
        if self.has_trailers { SizeHint::default() } else { self.body.size_hint() }
    }
}

impl Drop for TrackedBody {
    fn drop(&mut self) {
        let mut local = self.io.lock();
        local.phase = Phase::Idle;
        local.held_in_a_stall = 0;
        // hyper stops at the length that was announced, and the client can count that far too.
        if self.unfinished && self.body.size_hint().exact().is_none() {
            local.break_off();
        }
    }
}

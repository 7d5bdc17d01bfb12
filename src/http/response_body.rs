use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::connection::Http;
use super::failure::{explain, lost};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::net::pool::Checkout;

/// The streaming body of a response. Its connection stays open until it ends or is dropped,
/// whatever rotates meanwhile.
pub struct ResponseBody {
    /// `None` in a reply that no server has sent.
    incoming: Option<Incoming>,
    checkout: Option<Checkout<Http>>,
}

impl ResponseBody {
    pub(crate) fn new(incoming: Incoming, checkout: Option<Checkout<Http>>) -> Self {
        let mut body = Self { incoming: Some(incoming), checkout };
        body.finish_if(body.is_end_stream());
        body
    }

    pub(super) fn empty() -> Self {
        Self { incoming: None, checkout: None }
    }

    /// Reads the whole body, if it has at most `limit` bytes.
    ///
    /// # Errors
    /// When it is longer, or the connection breaks.
    pub async fn bytes(mut self, limit: usize) -> Result<Bytes, Error> {
        let too_large = || {
            Error::new(
                ErrorKind::ReplyTooLarge,
                format!("the reply is larger than the limit of {limit} bytes"),
            )
        };
        if self.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        let mut whole = Vec::new();
        while let Some(frame) = self.frame().await {
            let Ok(chunk) = frame?.into_data() else { continue };
            if whole.len() + chunk.len() > limit {
                return Err(too_large());
            }
            if whole.is_empty() && self.is_end_stream() {
                return Ok(chunk);
            }
            whole.extend_from_slice(&chunk);
        }
        Ok(whole.into())
    }

    /// The stream's window. `None` over HTTP/1.1.
    #[cfg(feature = "proxy")]
    pub(crate) fn window(&self) -> Option<usize> {
        match self.checkout.as_ref()?.sender() {
            super::connection::Sender::Http1(..) => None,
            super::connection::Sender::Http2(.., window) => Some(window.bytes as usize),
        }
    }

    fn poll_incoming(&mut self, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        match &mut self.incoming {
            Some(incoming) => Pin::new(incoming).poll_frame(cx),
            None => Poll::Ready(None),
        }
    }

    fn finish_if(&mut self, ended: bool) {
        if let Some(checkout) = self.checkout.take_if(|_| ended) {
            checkout.finish();
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let frame = ready!(self.poll_incoming(cx));
        let ended = match &frame {
            Some(Ok(frame)) => frame.is_trailers() || self.is_end_stream(),
            Some(Err(_)) => false,
            None => true,
        };
        self.finish_if(ended);
        let explained = |failure| match &self.checkout {
            Some(checkout) => explain(checkout, failure, false),
            None => lost(failure),
        };
        Poll::Ready(frame.map(|frame| frame.map_err(explained)))
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.as_ref().map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}

impl Drop for ResponseBody {
    /// A reply that has all arrived was not abandoned, even if nobody has read it to its end.
    fn drop(&mut self) {
        let mut cx = Context::from_waker(Waker::noop());
        for _ in 0..MAX_DISCARDED_FRAMES {
            self.finish_if(self.size_hint().exact() == Some(0));
            if self.checkout.is_none() {
                return;
            }
            match self.poll_incoming(&mut cx) {
                Poll::Ready(Some(Ok(_))) => {}
                Poll::Ready(None) => self.finish_if(true),
                Poll::Ready(Some(Err(_))) | Poll::Pending => return,
            }
        }
    }
}

impl fmt::Debug for ResponseBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}

const MAX_DISCARDED_FRAMES: usize = 32;

//! Request and response bodies.

use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::connection::{Http, explain, lost};
use crate::net::Checkout;
use crate::{Error, ErrorKind, lock};

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The body of one attempt.
pub(crate) enum Outgoing {
    Whole(Full<Bytes>),
    Stream(UnsyncBoxBody<Bytes, io::Error>),
}

impl Body for Outgoing {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self.get_mut() {
            Self::Whole(body) => Pin::new(body).poll_frame(cx).map_err(|never| match never {}),
            Self::Stream(body) => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(body) => body.is_end_stream(),
            Self::Stream(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(body) => body.size_hint(),
            Self::Stream(body) => body.size_hint(),
        }
    }
}

/// The body of a request across its attempts.
pub(crate) enum Payload {
    Whole(Bytes),
    Stream {
        /// Empty once it has been handed to a connection.
        body: Mutex<Option<Outgoing>>,
        /// Why the caller's body ended early. hyper reports that as a failure of the exchange.
        failure: Arc<OnceLock<Error>>,
    },
}

impl Payload {
    /// A small body of known length is read ahead, so that it can be sent again.
    pub(crate) async fn new<B>(body: B, limit: Duration) -> Result<Self, Error>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        if body.is_end_stream() {
            return Ok(Self::Whole(Bytes::new()));
        }
        let small =
            body.size_hint().exact().is_some_and(|length| length <= MAX_REPLAYABLE_BYTES as u64);
        let body = body.map_err(|error| io::Error::other(error.into())).boxed_unsync();
        if !small {
            return Ok(Self::stream(body));
        }
        let late = |_| {
            Error::new(ErrorKind::TimedOut, "the request's body did not arrive in time")
                .unprocessed()
        };
        Box::pin(tokio::time::timeout(limit, Self::read_ahead(body))).await.map_err(late)?
    }

    async fn read_ahead(body: UnsyncBoxBody<Bytes, io::Error>) -> Result<Self, Error> {
        let whole = body.collect().await.map_err(|error| unreadable(&error))?;
        Ok(match whole.trailers() {
            None => Self::Whole(whole.to_bytes()),
            Some(_) => Self::stream(whole.map_err(|never| match never {}).boxed_unsync()),
        })
    }

    fn stream(body: UnsyncBoxBody<Bytes, io::Error>) -> Self {
        let failure = Arc::new(OnceLock::new());
        let record = failure.clone();
        let body = body.map_err(move |error| {
            record.get_or_init(|| {
                let mut abandoned = unreadable(&error);
                abandoned.0.unprocessed = false;
                abandoned
            });
            error
        });
        Self::Stream { body: Mutex::new(Some(Outgoing::Stream(body.boxed_unsync()))), failure }
    }

    pub(super) fn take(&self) -> Option<Outgoing> {
        match self {
            Self::Whole(bytes) => Some(Outgoing::Whole(Full::new(bytes.clone()))),
            Self::Stream { body, .. } => lock(body).take(),
        }
    }

    pub(super) fn put_back(&self, unsent: Outgoing) {
        if let Self::Stream { body, .. } = self {
            *lock(body) = Some(unsent);
        }
    }

    pub(super) fn is_spent(&self) -> bool {
        matches!(self, Self::Stream { body, .. } if lock(body).is_none())
    }

    pub(super) fn failure(&self) -> Option<Error> {
        match self {
            Self::Whole(_) => None,
            Self::Stream { failure, .. } => failure.get().cloned(),
        }
    }
}

fn unreadable(error: &io::Error) -> Error {
    Error::invalid(format!("cannot read the request's body: {error}"))
}

/// The streaming body of a response. Its connection stays open until it ends or is dropped,
/// whatever rotates meanwhile.
pub struct ResponseBody {
    incoming: Incoming,
    checkout: Option<Checkout<Http>>,
}

impl ResponseBody {
    pub(super) fn new(incoming: Incoming, checkout: Option<Checkout<Http>>) -> Self {
        let mut body = Self { incoming, checkout };
        body.finish_if(body.incoming.is_end_stream());
        body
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
        let frame = ready!(Pin::new(&mut self.incoming).poll_frame(cx));
        let ended = match &frame {
            Some(Ok(frame)) => frame.is_trailers() || self.incoming.is_end_stream(),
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
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}

impl fmt::Debug for ResponseBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}

const MAX_REPLAYABLE_BYTES: usize = 64 << 10;

//! A request's body, which may have to be sent more than once.

use std::io;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Body;

use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::util::sync::lock;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The body of one attempt.
pub(crate) type Outgoing = Either<Full<Bytes>, UnsyncBoxBody<Bytes, io::Error>>;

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
            record.get_or_init(|| unreadable(&error).processed(true));
            error
        });
        Self::Stream { body: Mutex::new(Some(Either::Right(body.boxed_unsync()))), failure }
    }

    pub(crate) fn take(&self) -> Option<Outgoing> {
        match self {
            Self::Whole(bytes) => Some(Either::Left(Full::new(bytes.clone()))),
            Self::Stream { body, .. } => lock(body).take(),
        }
    }

    pub(crate) fn put_back(&self, unsent: Outgoing) {
        if let Self::Stream { body, .. } = self {
            *lock(body) = Some(unsent);
        }
    }

    pub(crate) fn is_spent(&self) -> bool {
        matches!(self, Self::Stream { body, .. } if lock(body).is_none())
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        match self {
            Self::Whole(_) => None,
            Self::Stream { failure, .. } => failure.get().cloned(),
        }
    }
}

fn unreadable(error: &io::Error) -> Error {
    Error::invalid(format!("cannot read the request's body: {error}"))
}

pub(super) const MAX_REPLAYABLE_BYTES: usize = 64 << 10;

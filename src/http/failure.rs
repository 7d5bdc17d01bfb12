//! What hyper's errors say about a request and its connection.

use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::net::pool::Checkout;
use crate::net::protocol::Protocol;

/// Explains a failed exchange, and retires its connection unless only one stream has suffered.
pub(super) fn explain(
    checkout: &Checkout<impl Protocol>,
    failure: hyper::Error,
    unsent: bool,
) -> Error {
    let unprocessed = unsent || turned_away(&failure);
    let own_stream = is_stream_error(&failure);
    let error = lost(failure).processed(!unprocessed);
    if own_stream { error } else { checkout.broke(error) }
}

/// A refused stream, or one above a GOAWAY's last ID, was never handed to the application.
fn turned_away(error: &hyper::Error) -> bool {
    causes(error).filter_map(|cause| cause.downcast_ref::<h2::Error>()).any(|h2| {
        match h2.reason() {
            Some(h2::Reason::REFUSED_STREAM) => h2.is_remote(),
            Some(h2::Reason::NO_ERROR) => h2.is_remote() && h2.is_go_away(),
            _ => false,
        }
    })
}

/// A server that refuses streams has no use for more on that connection, so that does not count.
fn is_stream_error(error: &hyper::Error) -> bool {
    let mut h2_errors = causes(error).filter_map(|cause| cause.downcast_ref::<h2::Error>());
    h2_errors.any(|h2| h2.is_reset() && h2.reason() != Some(h2::Reason::REFUSED_STREAM))
}

fn causes(error: &hyper::Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source())
}

pub(super) fn lost(error: hyper::Error) -> Error {
    let detail = causes(&error).map(ToString::to_string).collect::<Vec<_>>().join(": ");
    let explained = if error.is_parse() {
        Error::new(ErrorKind::InvalidReply, format!("the reply is not valid HTTP: {detail}"))
    } else {
        Error::new(ErrorKind::ConnectionLost, format!("the connection was lost: {detail}"))
    };

    explained.caused_by(error)
}

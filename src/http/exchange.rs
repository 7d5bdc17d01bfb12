//! One request and its response, on one connection.

use std::future::poll_fn;
use std::time::Duration;

use hyper::header::{CONNECTION, HOST, HeaderValue, ORIGIN};
use hyper::http::request::Parts;
use hyper::http::uri::{PathAndQuery, Scheme};
use hyper::{Request, Response, StatusCode, Uri, Version};
use tokio::time::timeout;

use super::connection::{Http, Sender};
use super::failure::explain;
use super::request_body::Payload;
use super::response_body::ResponseBody;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::net::pool::Checkout;
use crate::util::sync::lock;

/// Marks a request whose `Origin` is to name the server that it goes to, whichever that is.
#[derive(Clone, Copy)]
pub(crate) struct SameOrigin;

/// Sends one request for `uri`, and returns with the head of its response.
pub(crate) async fn exchange(
    checkout: Checkout<Http>,
    head: &Parts,
    uri: &Uri,
    payload: &Payload,
) -> Result<Response<ResponseBody>, Error> {
    let unusable = || {
        checkout
            .broke(Error::new(ErrorKind::ConnectionLost, "the connection has closed").unprocessed())
    };
    if let Sender::Http1(sender, _) = checkout.sender()
        && !lock(sender).is_ready()
    {
        // Ready in a moment, unless the server answered the last request without reading it all.
        let ready = timeout(READY_TIMEOUT, poll_fn(|cx| lock(sender).poll_ready(cx))).await;
        ready.ok().and_then(Result::ok).ok_or_else(unusable)?;
    }
    let prefix = if head.uri.authority().is_some() { "" } else { &checkout.address().prefix };
    let target = target(prefix, uri)?;
    let Some(body) = payload.take() else {
        let message = "the request's body was a stream, and cannot be sent again";
        return Err(Error::new(ErrorKind::ConnectionLost, message).last_attempt());
    };
    let mut request = Request::new(body);
    *request.method_mut() = head.method.clone();
    request.headers_mut().clone_from(&head.headers);
    if head.extensions.get::<SameOrigin>().is_some() {
        let host = match checkout.sender() {
            Sender::Http1(_, host) => host.as_bytes(),
            Sender::Http2(_, authority, _) => authority.as_str().as_bytes(),
        };
        let origin =
            HeaderValue::from_bytes(&[b"https://", host].concat()).map_err(Error::invalid)?;
        request.headers_mut().insert(ORIGIN, origin);
    }
    let sent = match checkout.sender() {
        Sender::Http1(sender, host) => {
            *request.uri_mut() = target.into();
            request.headers_mut().entry(HOST).or_insert_with(|| host.clone());
            let response = lock(sender).try_send_request(request);
            response.await
        }
        Sender::Http2(sender, authority, _) => {
            let host =
                request.headers_mut().remove(HOST).and_then(|host| host.as_bytes().try_into().ok());
            let uri = Uri::builder()
                .scheme(Scheme::HTTPS)
                .authority(host.unwrap_or_else(|| authority.clone()));
            *request.uri_mut() = uri.path_and_query(target).build().map_err(Error::invalid)?;
            *request.version_mut() = Version::HTTP_2;
            sender.clone().try_send_request(request).await
        }
    };
    match sent {
        Ok(mut response) => {
            if matches!(
                response.status(),
                StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT
            ) {
                response.extensions_mut().insert(checkout.address().clone());
            }
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                checkout.note_upgrade();
            }
            let closes = response.headers().get(CONNECTION).is_some_and(|value| value == "close");
            let checkout = (response.status() != StatusCode::SWITCHING_PROTOCOLS && !closes)
                .then_some(checkout);
            Ok(response.map(|incoming| ResponseBody::new(incoming, checkout)))
        }
        Err(mut failure) => {
            let unsent =
                failure.take_message().map(|request| payload.put_back(request.into_body()));
            let error = match payload.failure() {
                Some(own_fault) => own_fault,
                None => explain(&checkout, failure.into_error(), unsent.is_some()),
            };
            Err(if payload.is_spent() { error.last_attempt() } else { error })
        }
    }
}

fn target(prefix: &str, uri: &Uri) -> Result<PathAndQuery, Error> {
    match uri.path_and_query() {
        Some(target) if prefix.is_empty() => Ok(target.clone()),
        target => format!("{prefix}{}", target.map_or("/", PathAndQuery::as_str))
            .try_into()
            .map_err(Error::invalid),
    }
}

const READY_TIMEOUT: Duration = Duration::from_millis(500);

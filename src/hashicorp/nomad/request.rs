//! The wire form of a call, and what its errors mean.

use std::time::Duration;

use futures_util::{AsyncRead, AsyncWrite};
use rmpv::Value;
use secrecy::ExposeSecret;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use zeroize::Zeroizing;

use super::channel::Channel;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::redact::redact_value;
use crate::hashicorp::wire::record;
use crate::token::refusal::scrub;
use crate::token::value::Secret;

/// The fields of a request's body. Go flattens the common ones into each request type.
#[derive(Clone, Default)]
pub(super) struct Fields(Vec<(Value, Value)>);

impl Fields {
    pub(super) fn of(arguments: &(impl Serialize + ?Sized)) -> Result<Self, Error> {
        let unusable = |error: &dyn std::fmt::Display| {
            Error::invalid(format!("the arguments cannot be encoded: {error}"))
        };
        let bytes = rmp_serde::to_vec_named(arguments).map_err(|error| unusable(&error))?;
        match rmpv::decode::read_value(&mut bytes.as_slice()).map_err(|error| unusable(&error))? {
            Value::Map(fields) => Ok(Self(fields)),
            Value::Nil => Ok(Self::default()),
            _ => Err(Error::invalid("the arguments must be a map or a struct with named fields")),
        }
    }

    pub(super) fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.0.retain(|(known, _)| known.as_str() != Some(name));
        self.0.push((name.into(), value.into()));
        self
    }

    pub(super) fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|(known, _)| known.as_str() == Some(name)).map(|(_, value)| value)
    }

    /// The method, and the job, service or variable that it is about. Other fields may be secret.
    pub(super) fn call_name(&self, method: &str) -> String {
        let variable = self.get("Var").and_then(Value::as_map).into_iter().flatten();
        let mut fields = self.0.iter().chain(variable);
        let subject = fields
            .find(|(name, _)| matches!(name.as_str(), Some("JobID" | "ServiceName" | "Path")))
            .and_then(|(_, value)| value.as_str());
        match subject {
            Some(subject) => format!("{method} {}", redact_value(subject)),
            None => method.into(),
        }
    }

    /// How long the server may hold the reply.
    pub(super) fn wait(&self) -> Duration {
        let number = |name| self.get(name).and_then(Value::as_u64).filter(|number| *number > 0);
        let asked = number("MaxQueryTime").map_or(MAX_WAIT, Duration::from_nanos);
        number("MinQueryIndex").map_or(Duration::ZERO, |_| asked.min(MAX_WAIT))
    }

    pub(super) fn with_wait(&self, wait: Duration) -> Self {
        self.clone().with("MaxQueryTime", wait.min(MAX_WAIT).as_nanos() as u64)
    }

    /// A header with `header`'s fields, then the body. The caller's own fields beat `common`.
    pub(super) fn encode(
        &self,
        header: &[(&str, Value)],
        common: &[(&str, Option<&str>)],
    ) -> Zeroizing<Vec<u8>> {
        let common = || {
            common
                .iter()
                .filter(|(name, _)| self.get(name).is_none())
                .filter_map(|(name, value)| Some((name, (*value)?)))
        };
        let mut out = Zeroizing::new(Vec::with_capacity(256));
        // Writing to a vector cannot fail.
        let _ = rmp::encode::write_map_len(&mut *out, header.len() as u32);
        for (name, value) in header {
            let _ = (
                rmp::encode::write_str(&mut *out, name),
                rmpv::encode::write_value(&mut *out, value),
            );
        }
        let _ = rmp::encode::write_map_len(&mut *out, (self.0.len() + common().count()) as u32);
        for (name, value) in common() {
            let _ =
                (rmp::encode::write_str(&mut *out, name), rmp::encode::write_str(&mut *out, value));
        }
        for (name, value) in &self.0 {
            let _ = (
                rmpv::encode::write_value(&mut *out, name),
                rmpv::encode::write_value(&mut *out, value),
            );
        }
        out
    }
}

/// Where a client's calls go.
#[derive(Clone, Debug)]
pub(super) struct Scope {
    pub(super) region: String,
    pub(super) namespace: String,
}

impl Scope {
    pub(super) fn common<'a>(
        &'a self,
        secret: Option<&'a Secret>,
    ) -> [(&'static str, Option<&'a str>); 3] {
        let token = secret.map(|secret| secret.expose_secret());
        [("Region", Some(&self.region)), ("Namespace", Some(&self.namespace)), ("AuthToken", token)]
    }
}

/// A stream carries one call at a time, so the sequence number tells nothing apart.
pub(super) fn header(method: &str) -> [(&'static str, Value); 2] {
    [("ServiceMethod", method.into()), ("Seq", 1.into())]
}

/// Sends an encoded call and reads its reply. The inner error is the server's.
pub(super) async fn round_trip<T: DeserializeOwned, S: AsyncRead + AsyncWrite + Unpin>(
    channel: &mut Channel<S>,
    request: &[u8],
    limit: usize,
) -> Result<Result<T, String>, Error> {
    channel.send(request).await?;
    let Acknowledgement { error } = channel.receive(MAX_HEADER_BYTES).await?;
    if error.is_empty() {
        return Ok(Ok(channel.receive(limit).await?));
    }
    channel.receive::<IgnoredAny>(limit).await?;
    Ok(Err(error))
}

record! {
    pub(super) struct Acknowledgement {
        "Error" error: String,
    }
}

/// By Nomad's naming, methods that only read. Anything else is treated as a write.
pub(super) fn is_read(method: &str) -> bool {
    let (service, verb) = method.split_once('.').unwrap_or_default();
    service == "Status"
        || ["Get", "List", "Read", "WhoAmI"].iter().any(|prefix| verb.starts_with(prefix))
}

pub(super) fn server_error(method: &str, text: &str, secret: Option<&Secret>) -> Error {
    let words = scrub(text, secret);
    // Each server that forwards the call adds a prefix.
    let bare = words.trim_start_matches("rpc error: ");
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| bare.contains(phrase));
    let kind = match bare {
        "No cluster leader" | "Not ready to serve consistent reads" => ErrorKind::Leaderless,
        "ACL token not found" | "ACL token expired" => ErrorKind::TokenDead,
        _ if bare.ends_with("Permission denied") => ErrorKind::TokenTooWeak,
        _ if bare.starts_with("rpc: can't find") => ErrorKind::NotFound,
        _ if says(&[
            "leadership lost",
            "not the leader",
            "failed to get conn",
            "EOF",
            "connection re",
            "broken pipe",
            "stream closed",
            "session shutdown",
            "i/o deadline",
            "raft is already shutdown",
            "subscription closed",
        ]) =>
        {
            ErrorKind::Unavailable
        }
        _ => ErrorKind::Rejected,
    };
    let hint = if bare == "No path to region" { ". Fix: check the region (`region`)" } else { "" };
    let error = Error::new(kind, format!("Nomad answered {method} with: {words}{hint}"));
    let status =
        bare.strip_prefix("RPC Error:: ").and_then(|rest| rest.split(',').next()?.parse().ok());
    let error = error.with_status(status).with_server_message(bare);
    // The follower never reached the leader.
    if bare.starts_with("failed to get conn") { error.unprocessed() } else { error }
}

pub(super) const MAX_HEADER_BYTES: usize = 1 << 20;
const MAX_WAIT: Duration = Duration::from_secs(300);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_two_maps() {
        let encoded = Fields::default()
            .encode(&header("Node.List"), &[("Region", Some("global")), ("AuthToken", None)]);
        assert_eq!(
            **encoded,
            *b"\x82\xadServiceMethod\xa9Node.List\xa3Seq\x01\x81\xa6Region\xa6global"
        );
    }

    #[test]
    fn only_methods_that_read_are_repeated() {
        assert!(
            ["Status.Leader", "Job.GetJob", "Node.List", "Variables.Read"].into_iter().all(is_read)
        );
        assert!(
            !["Job.Register", "Job.Dispatch", "Variables.Apply", "List"].into_iter().any(is_read)
        );
    }
}

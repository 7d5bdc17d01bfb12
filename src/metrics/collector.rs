use std::fmt;
use std::sync::Arc;

use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;

use super::families::{Families, Series};
use super::labels::distinct_labels;
use crate::error::kind::ErrorKind;
use crate::identity::keyloader::Keyloader;
use crate::identity::status::Status;
use crate::identity::traffic::{CallCount, HandshakeResult};
use crate::identity::validity::Validity;
use crate::refresh::health::{Health, HealthRecord};
use crate::token::value::Token;

/// Exports identities and tokens. The name of each is its `identity` label. Of several of one kind
/// and name, the first keeps the name, and the others get `#2`, `#3` and so on after it, in the order
/// in which they were added. What is added twice is exported once.
///
/// ```
/// # fn run(keys: freshtls::Keyloader) {
/// let mut registry = prometheus_client::registry::Registry::default();
/// registry.register_collector(Box::new(freshtls::metrics::Collector::new().keyloader(&keys)));
/// # }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Collector {
    keyloaders: Vec<Keyloader>,
    tokens: Vec<Token>,
    /// Kind, name and record of whatever else renews itself.
    others: Vec<(&'static str, String, Arc<HealthRecord>)>,
}

impl Collector {
    /// A collector with nothing in it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an identity.
    pub fn keyloader(mut self, keys: &Keyloader) -> Self {
        if self.keyloaders.iter().all(|known| !Arc::ptr_eq(known.store(), keys.store())) {
            self.keyloaders.push(keys.clone());
        }
        self
    }

    /// Adds a token.
    pub fn token(mut self, token: &Token) -> Self {
        if self.tokens.iter().all(|known| !known.is_clone_of(token)) {
            self.tokens.push(token.clone());
        }
        self
    }

    /// One scrape in Prometheus's text format, for a program that has no registry.
    pub fn text(&self) -> String {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self.clone()));
        encode(&registry)
    }

    /// Adds something else that renews itself.
    #[cfg(any(feature = "consul", feature = "vault"))]
    pub(crate) fn other(
        mut self,
        kind: &'static str,
        name: &str,
        record: &Arc<HealthRecord>,
    ) -> Self {
        if self.others.iter().all(|(.., known)| !Arc::ptr_eq(known, record)) {
            self.others.push((kind, name.into(), record.clone()));
        }
        self
    }

    pub(crate) fn encode_identities(&self, out: &mut Families<'_, '_>) -> fmt::Result {
        let all: Vec<_> = self.keyloaders.iter().map(Keyloader::status).collect();
        let names: Vec<_> = all.iter().map(|status| ("identity", status.name())).collect();
        let labels = distinct_labels(&names);
        let each = |series: &dyn Fn(&Status) -> Vec<Series>| -> Vec<Series> {
            all.iter()
                .zip(&labels)
                .flat_map(|(status, label)| {
                    series(status).into_iter().map(|series| series.of(label))
                })
                .collect()
        };
        let by_role = |status: &Status, edge| Series::by_role(status.first_to_expire(), edge);
        let info = |status: &Status| {
            let mut leaves: Vec<_> = status.in_use().filter_map(|it| it.leaf()).collect();
            leaves.sort_by_key(|leaf| leaf.fingerprint());
            leaves.dedup();
            Vec::from_iter(leaves.into_iter().map(Series::about))
        };
        let connections = |status: &Status| {
            let states = [
                ("current", status.current_connections()),
                ("draining", status.draining_connections()),
            ];
            states.map(|(state, count)| Series::new(count).label("state", state)).into()
        };
        let handshakes = |status: &Status| {
            HandshakeResult::ALL
                .map(|result| Series::new(status.handshakes(result)).label("result", result.name()))
                .into()
        };
        out.gauge(
            "cert_not_after_timestamp_seconds",
            "When the certificate in use expires.",
            each(&|status| by_role(status, Validity::not_after)),
        )?;
        out.gauge(
            "cert_not_before_timestamp_seconds",
            "When the certificate in use became valid.",
            each(&|status| by_role(status, Validity::not_before)),
        )?;
        out.gauge(
            "cert_expires_in_seconds",
            "Time until the identity stops working.",
            each(&|status| vec![Series::new(status.expires_in_seconds())]),
        )?;
        let crl = |status: &Status| {
            Vec::from_iter(
                status.generation().crl_next_update().map(|time| Series::new(time.unix())),
            )
        };
        out.gauge(
            "crl_next_update_timestamp_seconds",
            "When the first revocation list is due for an update.",
            each(&crl),
        )?;
        out.gauge("cert_info", "The certificate in use.", each(&info))?;
        out.gauge(
            "cert_refused",
            "How many servers refuse the current certificate.",
            each(&|status| vec![Series::new(status.refusals().len())]),
        )?;
        out.gauge(
            "fallback_active",
            "How many servers are being called with an earlier certificate.",
            each(&|status| vec![Series::new(status.in_use().count() - 1)]),
        )?;
        out.gauge(
            "generation",
            "Goes up with each change of the identity.",
            each(&|status| vec![Series::new(status.generation().number())]),
        )?;
        out.counter(
            "reloads",
            "Reloads that changed the identity, or failed.",
            each(&|status| outcomes(status.health())),
        )?;
        out.gauge(
            "last_reload_successful",
            "Whether the latest reload worked.",
            each(&|status| vec![successful(status.health())]),
        )?;
        out.gauge(
            "connections",
            "Open connections on the current and on older certificates.",
            each(&connections),
        )?;
        let call = |it: &CallCount| {
            Series::new(it.count)
                .label("server", &it.server)
                .label("outcome", it.failure.map_or("ok", ErrorKind::name))
        };
        out.counter(
            "calls",
            "Calls by server and outcome. Each retry counts.",
            each(&|status| status.calls().iter().map(call).collect()),
        )?;
        out.counter("handshakes", "TLS handshakes by their result.", each(&handshakes))
    }

    fn encode_renewals(&self, out: &mut Families<'_, '_>) -> fmt::Result {
        let tokens = self.tokens.iter().map(|token| ("token", token.name(), token.health()));
        let others =
            self.others.iter().map(|(kind, name, record)| (*kind, name.as_str(), record.health()));
        let all: Vec<_> = tokens.chain(others).collect();
        let names: Vec<_> = all.iter().map(|(kind, name, _)| (*kind, *name)).collect();
        let labels = distinct_labels(&names);
        let each = |series: &dyn Fn(&Health) -> Vec<Series>| -> Vec<Series> {
            let labelled = |((kind, _, health), label): (&(&str, &str, Health), &String)| {
                series(health)
                    .into_iter()
                    .map(|series| series.of(label).label("kind", *kind))
                    .collect::<Vec<_>>()
            };
            all.iter().zip(&labels).flat_map(labelled).collect()
        };
        let expiry = |health: &Health| {
            Vec::from_iter(health.expires_at().map(|time| Series::new(time.unix())))
        };
        out.gauge(
            "token_not_after_timestamp_seconds",
            "When the token in use expires, where that is known.",
            each(&expiry),
        )?;
        out.counter("renewals", "Renewals that worked, or failed.", each(&outcomes))?;
        out.gauge(
            "last_renewal_successful",
            "Whether the latest renewal worked.",
            each(&|health| vec![successful(health)]),
        )
    }
}

impl prometheus_client::collector::Collector for Collector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut out = Families(&mut encoder);
        self.encode_identities(&mut out)?;
        self.encode_renewals(&mut out)
    }
}

pub(crate) fn encode(registry: &Registry) -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_text::encode(&mut text, registry);
    text
}

fn outcomes(health: &Health) -> Vec<Series> {
    [("changed", health.changes()), ("failed", health.failures())]
        .map(|(result, count)| Series::new(count).label("result", result))
        .into()
}

fn successful(health: &Health) -> Series {
    Series::new(u8::from(health.last_error().is_none()))
}

//! Series and families of series, as every collector of ours writes them.

use std::fmt;

use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::validity::Validity;
use crate::util::time::Timestamp;

pub(crate) struct Series {
    labels: Vec<(&'static str, String)>,
    value: i64,
}

impl Series {
    /// The series of `cert_info`.
    pub(crate) fn about(leaf: &Certificate) -> Self {
        Self::new(1)
            .label("serial", leaf.serial())
            .label("fingerprint", leaf.fingerprint())
            .label("subject", leaf.subject())
            .label("issuer", leaf.issuer())
    }

    pub(crate) fn new(value: impl TryInto<i64>) -> Self {
        Self { labels: Vec::new(), value: value.try_into().unwrap_or(i64::MAX) }
    }

    pub(crate) fn label(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.labels.push((name, value.into()));
        self
    }

    /// One `edge` of the validity of the leaf, of its chain and of its CA.
    pub(crate) fn by_role(keys: &Generation, edge: fn(Validity) -> Timestamp) -> Vec<Self> {
        let roles = [
            ("leaf", keys.leaf().map(|leaf| leaf.validity())),
            ("chain", keys.chain_validity()),
            ("ca", keys.ca_validity()),
        ];
        let mut all = Vec::new();
        for (role, span) in roles {
            all.extend(span.map(|span| Self::new(edge(span).unix()).label("role", role)));
        }
        all
    }

    pub(crate) fn of(mut self, identity: &str) -> Self {
        self.labels.insert(0, ("identity", identity.into()));
        self
    }
}

pub(crate) struct Families<'a, 'b>(pub(crate) &'a mut DescriptorEncoder<'b>);

impl Families<'_, '_> {
    pub(crate) fn gauge(&mut self, name: &str, help: &str, all: Vec<Series>) -> fmt::Result {
        self.family(name, help, MetricType::Gauge, all)
    }

    /// The encoder adds `_total`.
    pub(crate) fn counter(&mut self, name: &str, help: &str, all: Vec<Series>) -> fmt::Result {
        self.family(name, help, MetricType::Counter, all)
    }

    /// The validity of each identity's leaf, for a command that looks at another program's files.
    #[cfg(feature = "commands")]
    pub(crate) fn leaves_on_disk(&mut self, leaves: &[(&str, Certificate)]) -> fmt::Result {
        let mut starts = Vec::new();
        let mut ends = Vec::new();
        for (name, leaf) in leaves {
            starts.push(Series::new(leaf.not_before().unix()).of(name).label("role", "leaf"));
            ends.push(Series::new(leaf.not_after().unix()).of(name).label("role", "leaf"));
        }
        self.gauge(
            "cert_not_before_timestamp_seconds",
            "When the certificate on disk became valid.",
            starts,
        )?;
        self.gauge(
            "cert_not_after_timestamp_seconds",
            "When the certificate on disk expires.",
            ends,
        )
    }

    fn family(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        all: Vec<Series>,
    ) -> fmt::Result {
        if all.is_empty() {
            return Ok(());
        }
        let name = format!("freshtls_{name}");
        let mut family = self.0.encode_descriptor(&name, help, None, kind)?;
        for Series { labels, value } in all {
            let mut series = family.encode_family(&labels)?;
            match kind {
                MetricType::Counter => series
                    .encode_counter::<Vec<(&str, String)>, _, u64>(&value.unsigned_abs(), None)?,
                _ => series.encode_gauge(&value)?,
            }
        }
        Ok(())
    }
}

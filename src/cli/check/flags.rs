//! What `freshtls check` is asked.

use std::path::PathBuf;
use std::time::Duration;

use crate::check::builder::Margin;
use crate::config::values::{duration, positive_duration};

/// Checks of several identities, each with its servers.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct CheckFlags {
    /// Also examine https://, tls://, nomad:// or consul://HOST:PORT. A final #NAME is its name (repeatable)
    #[arg(long, value_name = "URL")]
    pub(super) connect: Vec<String>,
    /// Check this route file, and its identities
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// Examine every port that the configs name. This is the default while their Nomad runs on this host
    #[arg(long)]
    pub(super) probe: bool,
    /// Also examine the servers and agents that Nomad and Consul know
    #[arg(long)]
    pub(super) discover: bool,
    /// With --discover: do not warn when no Vault is found, as there is none or --connect names it
    #[arg(long, requires = "discover")]
    pub(super) no_vault: bool,
    /// With --discover: leave out this node, host or HOST:PORT (repeatable)
    #[arg(long, value_name = "NODE", requires = "discover")]
    pub(super) skip: Vec<String>,
    /// Check the names as Nomad's RPC port in this region would
    #[arg(long)]
    pub(super) region: Option<String>,
    /// Warn when less than this is left: a part of the lifetime, or a duration such as 6h
    #[arg(long, value_name = "PERCENT|DURATION", value_parser = margin, default_value = "4%")]
    pub(super) warn_expiry: Margin,
    /// The limit for each connection
    #[arg(long, value_name = "DURATION", value_parser = positive_duration, default_value = "10s")]
    pub(super) timeout: Duration,
    /// Each --connect should present this certificate, and is stale if it does not
    #[arg(long, value_name = "FILE", requires = "connect", help_heading = TOOK)]
    pub(super) serves: Option<PathBuf>,
    /// Each --connect should accept just the CAs in this file. Default: with --serves, the file of --ca
    #[arg(long, value_name = "FILE", requires = "connect", help_heading = TOOK)]
    pub(super) serves_ca: Option<PathBuf>,
    /// How long after a change of its files a process may still use the old ones
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "0s", help_heading = TOOK)]
    pub(super) grace: Duration,
    /// Each server must accept the CAs in this file
    #[arg(long, value_name = "FILE", help_heading = SAFE)]
    pub(super) trusts: Option<PathBuf>,
    /// Each server must accept this candidate leaf
    #[arg(long, value_name = "FILE", help_heading = SAFE)]
    pub(super) accepts: Option<PathBuf>,
    /// Its key, unless that file holds it
    #[arg(long, value_name = "FILE", requires = "accepts", help_heading = SAFE)]
    pub(super) accepts_key: Option<PathBuf>,
    /// Each server's certificate must pass with only the roots in this file
    #[arg(long, value_name = "FILE", help_heading = SAFE)]
    pub(super) chains_to: Option<PathBuf>,
    /// Each server must refuse this old leaf
    #[arg(long, value_name = "FILE", help_heading = SAFE)]
    pub(super) refuses: Option<PathBuf>,
    /// Its key, unless that file holds it
    #[arg(long, value_name = "FILE", requires = "refuses", help_heading = SAFE)]
    pub(super) refuses_key: Option<PathBuf>,
}

fn margin(text: &str) -> Result<Margin, String> {
    let Some(percent) = text.strip_suffix('%') else {
        return positive_duration(text).map(Margin::Time);
    };
    let percent = percent.parse::<f64>().ok().filter(|percent| (0.0..=100.0).contains(percent));
    percent
        .map(|percent| Margin::Fraction(percent / 100.0))
        .ok_or_else(|| "it must be from 0% to 100%".into())
}

const TOOK: &str = "Did the reload take?";
const SAFE: &str = "Is the next step of a CA rotation safe?";

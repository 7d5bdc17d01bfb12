//! Nomad's addresses, as they are listed or as a function of the user's finds them.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::connection::DEFAULT_PORT;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::net::address::Address;
use crate::net::servers::Finder;

pub(super) fn parse_address(text: &str) -> Result<Address, Error> {
    Address::host_port(text.strip_prefix("nomad://").unwrap_or(text), DEFAULT_PORT)
}

pub(super) fn by_function<F, I, E>(find: impl Fn() -> F + Send + Sync + 'static) -> Finder
where
    F: Future<Output = Result<I, E>> + Send + 'static,
    I: IntoIterator<Item: AsRef<str>>,
    E: Display,
{
    let find = Arc::new(find);
    Finder::new(move || {
        let find = find.clone();
        async move {
            let nothing = |why: &dyn Display| {
                Error::new(ErrorKind::NoServers, format!("discovery found no Nomad server: {why}"))
            };
            let found = timeout(MAX_SEARCH_TIME, find()).await;
            let found = found
                .map_err(|_| nothing(&"it took over a minute"))?
                .map_err(|why| nothing(&why))?;
            let mut addresses = Vec::new();
            let mut why_none = "the list is empty".to_owned();
            for text in found.into_iter().take(MAX_SERVERS) {
                match parse_address(text.as_ref()) {
                    Ok(address) => addresses.push(address),
                    Err(error) => {
                        tracing::warn!("a Nomad server that was discovered is left out: {error}");
                        why_none = error.to_string();
                    }
                }
            }
            if addresses.is_empty() { Err(nothing(&why_none)) } else { Ok(addresses) }
        }
    })
}

pub(super) const MAX_SERVERS: usize = 32;
const MAX_SEARCH_TIME: Duration = Duration::from_secs(60);

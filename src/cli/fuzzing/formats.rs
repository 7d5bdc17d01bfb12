//! Certificates, agent configs, MessagePack and addresses.

use std::path::Path;

use crate::config::client_settings::Product;
use crate::config::settings::Settings;
use crate::hashicorp::nomad::scanner::Scanner;
use crate::identity::generation::Generation;
use crate::identity::material::Material;
use crate::identity::provider::default_provider;
use crate::net::address::{Address, Endpoint};
use crate::util::named_bytes::NamedBytes;
use crate::util::time::Timestamp;

/// A file either loads or is named in the finding.
pub fn identity(bytes: &[u8]) {
    let provider = default_provider();
    let file = NamedBytes::new("input", bytes);
    for cert in [None, Some(file.clone())] {
        let material = Material { cert, roots: vec![file.clone()], ..Material::default() };
        match Generation::parse(&material, provider.clone(), Timestamp::from_unix(1 << 31)) {
            Ok(generation) => assert!(generation.roots().next().is_some()),
            Err(finding) => assert_eq!(finding.path(), Some(Path::new("input"))),
        }
    }
}

/// A mistake names a line, and a config without one resolves without a panic.
pub fn agent_config(bytes: &[u8]) {
    let mut settings = Settings::from_vars([("", ""); 0]);
    match settings.agent.merge_bytes(bytes, Path::new("input")) {
        Ok(()) => {
            for product in [Product::Nomad, Product::Consul, Product::Vault] {
                drop(settings.resolve(product));
            }
        }
        Err(finding) => assert!(finding.cause().starts_with("line ")),
    }
}

/// The end is the same whether bytes come at once or singly, and is where `rmpv` stops.
pub fn msgpack(bytes: &[u8]) {
    let scan = |scanner: &mut Scanner, bytes| scanner.scan(bytes, 1 << 20).map_err(|e| e.kind());
    let whole = scan(&mut Scanner::default(), bytes);
    let mut scanner = Scanner::default();
    let singly = (0..=bytes.len())
        .map(|arrived| scan(&mut scanner, &bytes[..arrived]))
        .find(|outcome| *outcome != Ok(None));
    assert_eq!(singly.unwrap_or(Ok(None)), whole);
    if let Ok(Some(length)) = whole {
        let mut rest = bytes;
        rmpv::decode::read_value_ref(&mut rest).expect("the value is complete");
        assert_eq!(bytes.len() - rest.len(), length);
    }
}

/// An address that is shown reads back as the same place.
pub fn address(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    for address in [Address::url(&text), Address::host_port(&text, 4647)].into_iter().flatten() {
        let again = Address::url(&address.to_string());
        if matches!(address.endpoint, Endpoint::Tcp { .. }) {
            assert_eq!(again.expect("it was valid").endpoint, address.endpoint);
        }
    }
}

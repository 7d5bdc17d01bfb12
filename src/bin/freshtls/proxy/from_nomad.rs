//! Routes for the Consul and Vault of a Nomad agent's config, and what to put there instead.

use freshtls::config::Product;

use super::{Arguments, RouteSettings};
use crate::process::Failure;

pub(super) fn routes(arguments: &Arguments) -> Result<(Vec<RouteSettings>, String), Failure> {
    let settings = arguments.identity.settings()?;
    let (mut routes, mut stanzas) = (Vec::new(), String::from(INTRODUCTION));
    for product in [Product::Consul, Product::Vault]
        .into_iter()
        .filter(|product| settings.is_configured(*product))
    {
        let mut found =
            settings.clone().explicit(product, arguments.identity.flags()).resolve(product)?;
        if !found.addresses.iter().all(|address| address.starts_with("https://")) {
            tracing::warn!("Nomad's {product} address is not https://, so it gets no route");
            continue;
        }
        for file in [&mut found.cert, &mut found.key, &mut found.key_password_file, &mut found.ca]
            .into_iter()
            .flatten()
            .chain(&mut found.crls)
        {
            *file = std::path::absolute(&file)?;
        }
        let socket = std::path::absolute(arguments.socket_dir.join(format!("{product}.sock")))?
            .display()
            .to_string();
        let remove = if product == Product::Consul {
            "ssl, verify_ssl, ca_file"
        } else {
            "tls_server_name, ca_path, ca_file"
        };
        let address = serde_json::Value::from(format!("unix://{socket}"));
        stanzas += &format!(
            "\n\n{product} {{\n  address = {address}\n  # Remove {remove}, cert_file and key_file. Keep the rest.\n}}"
        );
        let mut route = arguments.route.clone();
        (route.name, route.listen, route.to) =
            (Some(product.name().into()), Some(format!("unix:{socket}")), found.addresses.clone());
        routes.push(route.with(found));
    }
    if routes.is_empty() {
        return Err(Failure::usage(
            "the Nomad config has no consul or vault block that uses TLS. Fix: if it points at this proxy already, \
             give a copy from before that change, or use --config with what --print-config wrote from it",
        ));
    }
    Ok((routes, stanzas))
}

const INTRODUCTION: &str = "\
# Change these blocks in Nomad's config, and restart Nomad once. The config then no longer
# names the real servers, so first save the routes with --print-config, for use with --config.";

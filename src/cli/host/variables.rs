//! Fills `${NAME}`, `${HOSTNAME}` and `${IP:eth0}` in, so that one config suits every host.

use std::net::IpAddr;

use nix::ifaddrs::getifaddrs;

pub(crate) fn expand(text: &str) -> Result<String, String> {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        let (name, after) = after.split_once('}').ok_or("a ${ is not closed")?;
        expanded += before;
        expanded += &value_of(name)?;
        rest = after;
    }
    Ok(expanded + rest)
}

/// The variable that stands for `name`, if that is this host's name or one of its addresses.
pub(crate) fn variable_for(name: &str) -> Option<String> {
    let mut variables = vec!["HOSTNAME".to_owned()];
    let outer = addresses().into_iter().filter(|(_, address)| !address.is_loopback());
    variables.extend(outer.map(|(interface, _)| format!("IP:{interface}")));
    let is_it =
        |variable: &String| name != "localhost" && value_of(variable).is_ok_and(|it| it == name);
    variables.into_iter().find(is_it).map(|variable| format!("${{{variable}}}"))
}

fn value_of(name: &str) -> Result<String, String> {
    if name == "HOSTNAME" {
        let host = nix::unistd::gethostname()
            .map_err(|error| format!("this host's name is not known: {error}"))?;
        return Ok(host.to_string_lossy().into());
    }
    let Some(interface) = name.strip_prefix("IP:") else {
        let value = std::env::var(name).unwrap_or_default();
        let unset = format!(
            "the variable {name:?} is not set. Fix: set it in the environment of this command"
        );
        return if value.is_empty() { Err(unset) } else { Ok(value) };
    };
    let own =
        addresses().into_iter().filter(|(name, _)| name == interface).map(|(_, address)| address);
    let address = own.min_by_key(IpAddr::is_ipv6).ok_or_else(|| {
        format!("the interface {interface:?} has no address. Fix: name one that `ip address` lists")
    })?;
    Ok(address.to_string())
}

/// Each with its interface. No peer could call one that is link-local.
fn addresses() -> Vec<(String, IpAddr)> {
    let mut all = Vec::new();
    for entry in getifaddrs().into_iter().flatten() {
        let Some(address) = entry.address else { continue };
        let four = address.as_sockaddr_in().map(|it| IpAddr::V4(it.ip()));
        let six =
            address.as_sockaddr_in6().map(|it| it.ip()).filter(|it| !it.is_unicast_link_local());
        all.extend(four.or(six.map(IpAddr::V6)).map(|ip| (entry.interface_name, ip)));
    }
    all
}

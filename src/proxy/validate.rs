//! Checks a route's settings without starting it.

use super::ingress::listener::LocalAddress;
use super::ingress::slots::{Budget, Slots};
use super::monitor::RouteState;
use super::route::Route;
use super::service::Service;
use super::shape::Shape;
use crate::config::route::RouteSettings;
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::identity::keyloader::Keyloader;

impl Route {
    /// Finds the mistakes that a start with these `keys` would find, but does not listen.
    pub(crate) async fn validate(
        settings: &RouteSettings,
        keys: &Keyloader,
        sources: &Settings,
    ) -> Result<(), Error> {
        let route = Self::with_keys(settings, keys, sources)?;
        let shape = Shape::of(&route)?;
        LocalAddress::of(&route, shape)
            .await
            .map_err(|why| Error::invalid(format!("cannot listen on {}: {why}", route.listen)))?;
        let slots = Slots::new(&route, &Budget::new(), 1);
        Service::new(&RouteState::new(route, String::new(), slots), shape, None).map(drop)
    }
}

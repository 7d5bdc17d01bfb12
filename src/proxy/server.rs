use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::ingress::sockets::SocketDeadline;
use super::monitor::Monitor;
use super::route::Route;
use super::spec::RouteSpec;
use super::table::{Change, Table};
use crate::error::call::Error;
use crate::refresh::requests::Reloader;

/// Routes that are listening. Connections wait until [`serve`](Self::serve) is called.
pub struct Proxy {
    pub(crate) table: Arc<Table>,
    /// Keeps a supervisor at work.
    pub(crate) _supervision: Option<Reloader>,
}

impl Proxy {
    /// Listens on every route's address, or on none.
    ///
    /// The descriptors that are free now are shared among the routes, so raise the limit on open
    /// files first.
    ///
    /// # Errors
    /// When a route is not valid, or its address is taken or not allowed.
    pub async fn bind(routes: impl IntoIterator<Item = Route>) -> Result<Self, Error> {
        let mut checked = Vec::new();
        for Route { config, keys } in routes {
            checked.push((RouteSpec::check(config, None, keys.current().leaf().is_some())?, keys));
        }
        RouteSpec::check_together(checked.iter().map(|(spec, _)| &**spec))?;
        let table = Arc::new(Table::new(Vec::new(), Monitor::new()));
        let proxy = Self { table, _supervision: None };
        let mut changes = Vec::new();
        for (spec, keys) in checked {
            let deadline = Arc::new(SocketDeadline::default());
            let location = proxy.table.sockets.locate(&spec, &deadline).await?;
            let entry = proxy.table.prepare(&spec, &keys, &location, &deadline).await?;
            changes.push((spec, Change::Serves(entry)));
        }
        proxy.table.replace(changes).await?;
        Ok(proxy)
    }

    /// A view of the routes, for status and metrics.
    pub fn monitor(&self) -> Monitor {
        self.table.monitor.clone()
    }

    /// Serves until `stop` ends. It then closes its listeners and idle connections, answers blocking
    /// queries with the present value, gives the rest `drain_timeout` to finish, and cuts them.
    /// Dropping the future cuts them at once.
    pub async fn serve(self, stop: impl Future<Output = ()>, drain_timeout: Duration) {
        self.table.serve(Some(drain_timeout));
        stop.await;
        self.table.stop().join_all().await;
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        drop(self.table.stop());
        self.table.shutdown.cut.cancel();
        // It takes a moment, unless a mount is dead, and by now there is no route to hold up.
        self.table.sockets.removals.wait_for(|_| true);
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Proxy").field(&self.monitor()).finish()
    }
}

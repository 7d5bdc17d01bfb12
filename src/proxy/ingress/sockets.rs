//! The proxy's open sockets, each known by what it really is. A route that changes, or is renamed,
//! therefore finds its socket again, and no client is refused meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use tokio::net::lookup_host;
use tokio::runtime::Handle;

use super::listener::Listener;
use super::socket_file::{Removals, SocketFile, real_path};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::proxy::spec::{Listen, RouteSpec};
use crate::refresh::deadline::ReadDeadline;
use crate::util::sync::lock;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SocketId {
    Tcp(SocketAddr),
    /// Port 0, which is another socket for each route's name.
    AnyPort(SocketAddr, String),
    /// With no link in it.
    Unix(PathBuf),
}

/// Where a route listens.
#[derive(Clone)]
pub(crate) struct Location {
    pub(crate) id: SocketId,
    /// A socket that was there before us, and is open whether or not the route serves.
    pub(crate) inherited: Option<Arc<Listener>>,
}

#[derive(Default)]
pub(crate) struct Sockets {
    own: Mutex<BTreeMap<SocketId, Weak<Listener>>>,
    inherited: Mutex<Vec<Arc<Listener>>>,
    /// Those of the inherited sockets that a route has named.
    inherited_ids: Mutex<BTreeSet<SocketId>>,
    pub(crate) removals: Arc<Removals>,
}

/// One route's calls to the file system of its socket.
#[derive(Default)]
pub(crate) struct SocketDeadline(tokio::sync::Mutex<ReadDeadline>);

impl Sockets {
    pub(crate) fn new(inherited: Vec<Listener>) -> Self {
        Self {
            inherited: Mutex::new(inherited.into_iter().map(Arc::new).collect()),
            ..Self::default()
        }
    }

    /// Looks up the route's name or path.
    pub(crate) async fn locate(
        &self,
        spec: &RouteSpec,
        deadline: &SocketDeadline,
    ) -> Result<Location, Error> {
        let inherited = self.inherited();
        let location = match &spec.listen {
            Listen::Tcp { host, port } => {
                let failed =
                    |why| spec.cannot_listen(&format!("{why}. Fix: give unix:PATH or HOST:PORT"));
                let found = lookup_host((host.as_str(), *port))
                    .await
                    .map_err(|it| failed(it.to_string()))?;
                let address = found.min_by_key(SocketAddr::is_ipv6);
                let address = address.ok_or_else(|| failed("the name has no address".into()))?;
                spec.check_reach(address)?;
                let id = match port {
                    0 => SocketId::AnyPort(address, spec.name().into()),
                    _ => SocketId::Tcp(address),
                };
                let inherited = inherited.into_iter().find(|it| it.tcp_address() == Some(address));
                Location { id, inherited }
            }
            Listen::Unix(path) => {
                let asked = path.clone();
                let resolve = move || {
                    let real = real_path(&asked);
                    // The names are compared first, so that no other socket's mount is touched.
                    let is_it = |path: PathBuf| {
                        path.file_name() == real.file_name() && real_path(&path) == real
                    };
                    let inherited = inherited.into_iter().find(|it| it.path().is_some_and(is_it));
                    Location { id: SocketId::Unix(real), inherited }
                };
                deadline.run(spec, path, resolve).await?
            }
        };
        if location.inherited.is_some() {
            lock(&self.inherited_ids).insert(location.id.clone());
        }
        Ok(location)
    }

    pub(crate) fn is_inherited(&self, id: &SocketId) -> bool {
        lock(&self.inherited_ids).contains(id)
    }

    /// The socket that is open there, or else a new one. One that is open keeps its access for now.
    pub(crate) async fn open(
        &self,
        spec: &RouteSpec,
        location: &Location,
        deadline: &SocketDeadline,
    ) -> Result<Arc<Listener>, Error> {
        if let Some(inherited) = &location.inherited {
            return Ok(inherited.clone());
        }
        let open = lock(&self.own).get(&location.id).and_then(Weak::upgrade);
        let listener = match (&location.id, open) {
            (SocketId::Tcp(_) | SocketId::AnyPort(..), Some(open)) => open,
            (SocketId::Tcp(address) | SocketId::AnyPort(address, _), None) => {
                let failed =
                    |error| spec.cannot_listen(&format!("{error}. Fix: choose a free port"));
                Arc::new(Listener::bind_tcp(*address).map_err(failed)?)
            }
            (SocketId::Unix(real), open) => self.open_unix(spec, real, open, deadline).await?,
        };
        let mut own = lock(&self.own);
        own.insert(location.id.clone(), Arc::downgrade(&listener));
        own.extend(
            listener.tcp_address().map(|real| (SocketId::Tcp(real), Arc::downgrade(&listener))),
        );
        Ok(listener)
    }

    pub(crate) fn inherited(&self) -> Vec<Arc<Listener>> {
        lock(&self.inherited).clone()
    }

    pub(crate) fn forget_closed(&self) {
        lock(&self.own).retain(|_, listener| listener.strong_count() > 0);
    }

    pub(crate) fn close_inherited(&self) {
        lock(&self.inherited).clear();
    }

    async fn open_unix(
        &self,
        spec: &RouteSpec,
        real: &Path,
        open: Option<Arc<Listener>>,
        deadline: &SocketDeadline,
    ) -> Result<Arc<Listener>, Error> {
        let path = match &spec.listen {
            Listen::Unix(path) => path.clone(),
            Listen::Tcp { .. } => real.into(),
        };
        let target = real.to_owned();
        let access = spec.config.socket;
        let removals = self.removals.clone();
        let runtime = Handle::current();
        let bind = move || {
            if let Some(open) =
                open.filter(|it| it.file.as_ref().is_some_and(|file| file.is_in_place()))
            {
                return Ok(open);
            }
            let (file, socket) = SocketFile::bind(&path, &target, access, &removals)?;
            Listener::of_file(file, socket, &runtime)
                .map(Arc::new)
                .map_err(|error| error.to_string())
        };
        deadline.run(spec, real, bind).await?.map_err(|why| spec.cannot_listen(&why))
    }
}

impl SocketDeadline {
    /// Gives a socket of our own the mode and owner that `spec` asks for.
    pub(crate) async fn restrict(
        &self,
        spec: &RouteSpec,
        listener: &Listener,
    ) -> Result<(), Error> {
        let (Some(file), Listen::Unix(path)) = (listener.file.clone(), &spec.listen) else {
            return Ok(());
        };
        file.want(spec.config.socket);
        let applied = self.run(spec, path, move || file.apply_access()).await?;
        applied.map_err(|why| spec.cannot_listen(&why))
    }

    async fn run<T: Send + 'static>(
        &self,
        spec: &RouteSpec,
        path: &Path,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let outcome = self.0.lock().await.run(&[path.into()], work).await;
        let why =
            "its file system has not answered for 10 s. Fix: check whether that mount is dead";
        outcome.map_err(|_| spec.cannot_listen(why).with_kind(ErrorKind::TimedOut))
    }
}

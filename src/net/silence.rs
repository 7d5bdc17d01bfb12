//! Ends a TCP connection whose peer has gone silent while data was on its way.
//!
//! The kernel sends no keepalive probe then, and retransmits for a quarter of an hour.
//! `TCP_USER_TIMEOUT` would end that, but it also cuts a peer that is alive and does not read. So
//! after a write we ask the kernel when it last heard from the peer.

use std::io::{self, IoSlice};
use std::net::{IpAddr, Shutdown};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

use super::tcp_info::TcpInfo;

#[derive(Debug)]
pub(crate) struct WatchedTcp {
    pub(crate) socket: TcpStream,
    /// How long the peer may be silent. `None` leaves that to the kernel.
    limit: Option<Duration>,
    state: State,
}

#[derive(Debug)]
enum State {
    /// All that was written has been acknowledged, so keepalive is at work.
    Idle,
    NextLook(Pin<Box<Sleep>>),
    Silent,
}

impl WatchedTcp {
    pub(crate) fn new(socket: TcpStream, limit: Option<Duration>) -> Self {
        Self { socket, limit, state: State::Idle }
    }

    pub(crate) fn peer(&self) -> Option<IpAddr> {
        Some(self.socket.peer_addr().ok()?.ip())
    }

    fn write_with(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut TcpStream>, &mut Context<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let written = write(Pin::new(&mut self.socket), cx);
        match (&self.state, self.limit) {
            // Early, since the silence may have begun long before this write.
            (State::Idle, Some(limit)) => self.state = State::NextLook(Box::pin(sleep(limit / 4))),
            (State::NextLook(_), _) if written.is_ready() => return written,
            _ => {}
        }
        self.watch(cx)?;
        written
    }

    /// Fails once the peer is silent, and otherwise has the task woken for the next look.
    pub(crate) fn watch(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        while let (State::NextLook(timer), Some(limit)) = (&mut self.state, self.limit)
            && timer.as_mut().poll(cx).is_ready()
        {
            self.state = match TcpInfo::of(&self.socket) {
                Ok(info) if info.has_unacknowledged_data => match time_left(&info, limit) {
                    Some(left) => State::NextLook(Box::pin(sleep(left.min(limit)))),
                    None => self.give_up(),
                },
                Ok(_) => State::Idle,
                Err(error) => {
                    tracing::debug!("cannot tell whether a peer is silent: {error}");
                    State::NextLook(Box::pin(sleep(limit)))
                }
            };
        }
        match self.state {
            State::Silent => Err(io::Error::new(io::ErrorKind::TimedOut, "the peer is silent")),
            State::Idle | State::NextLook(_) => Ok(()),
        }
    }

    fn give_up(&self) -> State {
        let socket = SockRef::from(&self.socket);
        // What is unsent must not arrive long after its caller was told of the failure.
        let _ = socket.set_linger(Some(Duration::ZERO));
        // This wakes whoever waits for the other direction.
        let _ = socket.shutdown(Shutdown::Read);
        State::Silent
    }
}

impl AsyncRead for WatchedTcp {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.socket).poll_read(cx, buf);
        if read.is_pending() || matches!(self.state, State::Silent) {
            self.watch(cx)?;
        }
        read
    }
}

impl AsyncWrite for WatchedTcp {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.write_with(cx, |socket, cx| socket.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write_with(cx, |socket, cx| socket.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// `None` once the peer has been silent for too long.
fn time_left(info: &TcpInfo, limit: Duration) -> Option<Duration> {
    let limit = if info.is_window_closed { limit + CLOSED_WINDOW_PATIENCE } else { limit };
    limit.checked_sub(info.silent_for)
}

/// The kernel probes a closed window as rarely as every two minutes, and one probe may get lost.
const CLOSED_WINDOW_PATIENCE: Duration = Duration::from_secs(240);

//! A local client's socket, and what the proxy asks of it besides reads and writes.

use std::io;
use std::mem::MaybeUninit;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::{TcpStream, UnixStream};
use tokio_util::either::Either;

use crate::net::silence::WatchedTcp;

pub(crate) type Stream = Either<WatchedTcp, UnixStream>;

pub(crate) fn poll_readable(stream: &Stream, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
    match stream {
        Either::Left(tcp) => tcp.socket.poll_read_ready(cx),
        Either::Right(unix) => unix.poll_read_ready(cx),
    }
}

/// Ready once the client has closed at least its sending half. It takes no byte, and cannot see
/// past one that is unread.
pub(crate) fn poll_closed(stream: &mut Stream, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
    if let Either::Left(tcp) = stream {
        tcp.watch(cx)?;
    }
    let stream = &*stream;
    let peek = |socket: SockRef<'_>| socket.peek(&mut [MaybeUninit::uninit()]);
    loop {
        ready!(poll_readable(stream, cx))?;
        let peeked = match stream {
            Either::Left(WatchedTcp { socket, .. }) => {
                socket.try_io(Interest::READABLE, || peek(socket.into()))
            }
            Either::Right(unix) => unix.try_io(Interest::READABLE, || peek(unix.into())),
        };
        match peeked {
            Ok(1..) => return Poll::Pending,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            ended => return Poll::Ready(ended.map(drop)),
        }
    }
}

/// The TCP socket. A Unix socket has none of the options below.
pub(crate) fn as_tcp(stream: &Stream) -> Option<&TcpStream> {
    match stream {
        Either::Left(tcp) => Some(&tcp.socket),
        Either::Right(_) => None,
    }
}

/// Makes a close a reset, which the peer sees as an error. It discards what is still unsent.
pub(crate) fn reset_on_close(tcp: &TcpStream, reset: bool) {
    let _ = SockRef::from(tcp).set_linger(reset.then_some(Duration::ZERO));
}

/// Waits until all that was written has been sent, for at most 30 s. Only Linux can tell.
pub(crate) async fn all_sent(tcp: &TcpStream) {
    #[cfg(target_os = "linux")]
    let _ = SockRef::from(tcp).set_tcp_notsent_lowat(1);
    for _ in 0..3000 {
        let at_once = Timespec::default();
        if poll(&mut [PollFd::new(tcp, PollFlags::OUT)], Some(&at_once)) != Ok(0) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Holds back a packet that is not full, for at most 200 ms. Only Linux can.
pub(crate) fn hold_until_shutdown(_tcp: &TcpStream) {
    #[cfg(target_os = "linux")]
    let _ = SockRef::from(_tcp).set_tcp_cork(true);
}

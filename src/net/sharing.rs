//! Whether a call may travel beside others.

/// What a call needs of its connection, so that it can harm no other call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sharing {
    Shared,
    /// One that carries nothing else meanwhile.
    Unshared,
    /// The same, in a protocol without multiplexing if the server has one.
    #[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only HTTP has two protocols"))]
    Serial,
}

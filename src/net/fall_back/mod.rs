//! What one server says of our certificates, and which of them it gets.
//!
//! That is the current one, unless the server refuses it and the user has asked for a fall-back. A
//! new certificate, and any that we fall back to, is then first tested on a connection of its own.
//! That spares the refusal to a tunnel or a streamed body, which cannot be sent again.

pub(super) mod driver;
mod machine;
#[cfg(test)]
mod tests;

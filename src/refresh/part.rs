/// A part of an identity. Each has its own last good value, and its own fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Part {
    /// Our certificate, with its intermediates and its key.
    Certificate,
    /// The CA certificates that peers are verified against.
    Ca,
    /// The revocation lists.
    Crls,
}

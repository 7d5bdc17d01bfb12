//! What a server has made of our certificate.

use crate::error::call::Error;

#[derive(Clone, Debug)]
pub(crate) enum Verdict {
    /// It has sent data, or has closed in good order.
    Accepted,
    /// It has said so, in an alert or in words that we know.
    Refused(Error),
    /// A reset, a bare close or silence. Servers end both accepted and refused connections like that.
    Inconclusive,
}

//! What Consul's errors mean.

use crate::error::call::Error;

pub(crate) fn acls_are_off(error: &Error) -> bool {
    error.status().is_some() && error.to_string().contains("ACL support disabled")
}

//! Writes Nomad's variables.

use std::collections::BTreeMap;

use serde_json::json;

use super::client::Nomad;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::wire::record;

impl Nomad {
    /// Writes a variable, whatever it held. Returns its new modify index.
    pub async fn put_variable(
        &self,
        path: &str,
        items: &BTreeMap<String, String>,
    ) -> Result<u64, Error> {
        self.apply("set", path, Some(items), 0).await
    }

    /// Writes a variable only if its modify index is still `index`; with 0, only if it does not
    /// exist. Returns its new modify index.
    ///
    /// # Errors
    /// With [`ErrorKind::Conflict`] when it has another index.
    pub async fn put_variable_cas(
        &self,
        path: &str,
        items: &BTreeMap<String, String>,
        index: u64,
    ) -> Result<u64, Error> {
        self.apply("cas", path, Some(items), index).await
    }

    /// Deletes a variable. One that does not exist is no error.
    pub async fn delete_variable(&self, path: &str) -> Result<(), Error> {
        self.apply("delete", path, None, 0).await.map(drop)
    }

    /// Deletes a variable only if its modify index is still `index`.
    ///
    /// # Errors
    /// With [`ErrorKind::Conflict`] when it has another index.
    pub async fn delete_variable_cas(&self, path: &str, index: u64) -> Result<(), Error> {
        self.apply("delete-cas", path, None, index).await.map(drop)
    }

    async fn apply(
        &self,
        operation: &str,
        path: &str,
        items: Option<&BTreeMap<String, String>>,
        index: u64,
    ) -> Result<u64, Error> {
        let namespace = &self.scope.namespace;
        let variable =
            json!({"Namespace": namespace, "Path": path, "Items": items, "ModifyIndex": index});
        let reply: Applied =
            self.call("Variables.Apply", &json!({"Op": operation, "Var": variable})).await?;
        match reply.result.as_str() {
            "ok" => Ok(reply.output.modify_index.max(reply.index)),
            "conflict" | "conflict-redacted" => {
                let why = format!(
                    "the variable {path:?} has changed meanwhile, so nothing was written. Fix: read it again"
                );
                Err(Error::new(ErrorKind::Conflict, why).unprocessed())
            }
            other => Err(Error::new(
                ErrorKind::Rejected,
                format!("Nomad did not write the variable {path:?}, and says {other:?}"),
            )),
        }
    }
}

record! {
    struct Applied {
        "Result" result: String,
        "Output" output: Written,
        "Index" index: u64,
    }

    struct Written {
        "ModifyIndex" modify_index: u64,
    }
}

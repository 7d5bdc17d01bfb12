//! A Vault token that a command prints, for any login that freshtls does not have itself.

use std::num::NonZeroU64;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;
use zeroize::Zeroizing;

use super::command_line::{CommandLine, kill_all};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::redact::redact;
use crate::hashicorp::vault::client::Vault;
use crate::refresh::health::HealthRecord;
use crate::refresh::renewal::{Renewal, Renewed, keep_renewing};
use crate::refresh::requests::Reloader;
use crate::token::value::{Secret, Token, TokenSender, validate};
use crate::util::time::Timestamp;

/// Returns the token, and how many calls it is good for if that is limited.
pub(super) async fn keep_fetched(
    vault: &Vault,
    line: &CommandLine,
) -> Result<(Token, Option<NonZeroU64>), Error> {
    let Fetched { secret, lifetime, uses } = fetch(vault, line).await?;
    let sender = TokenSender::new(NAME, secret, end(lifetime));
    let (reloader, requests) = Reloader::channel();
    let renewal = Rerun { vault: vault.clone(), line: line.clone(), sender: sender.clone() };
    keep_renewing(renewal, lifetime, requests);
    Ok((sender.token(Some(reloader)), uses))
}

struct Fetched {
    secret: Secret,
    /// `None` if it has no end, or may not ask for it. A refusal then brings the next token.
    lifetime: Option<Duration>,
    uses: Option<NonZeroU64>,
}

struct Rerun {
    vault: Vault,
    line: CommandLine,
    sender: TokenSender,
}

impl Renewal for Rerun {
    const IS_ASKED_BY_REFUSALS: bool = true;

    fn record(&self) -> &HealthRecord {
        self.sender.record()
    }

    async fn renew(&mut self, _replace: bool) -> Result<Renewed, Error> {
        let Fetched { secret, lifetime, .. } = fetch(&self.vault, &self.line).await?;
        Ok(Renewed { outcome: self.sender.publish(secret, end(lifetime)), lifetime })
    }

    async fn outdated(&mut self) {
        std::future::pending().await
    }
}

async fn fetch(vault: &Vault, line: &CommandLine) -> Result<Fetched, Error> {
    let secret = run(line).await?;
    let token = TokenSender::new(NAME, secret.clone(), None).token(None);
    match vault.with_token(token).look_up_own_token().await {
        Ok(own) => Ok(Fetched {
            secret,
            lifetime: (own.ttl > 0).then(|| Duration::from_secs(own.ttl.min(u32::MAX.into()))),
            uses: NonZeroU64::new(own.num_uses.unsigned_abs()),
        }),
        Err(error) if error.kind() == ErrorKind::TokenTooWeak => {
            Ok(Fetched { secret, lifetime: None, uses: None })
        }
        Err(error) => Err(error.within(format!("the token of the command {:?}", line.program()))),
    }
}

async fn run(line: &CommandLine) -> Result<Secret, Error> {
    let failed = |why: String| {
        Error::new(
            ErrorKind::Io,
            format!("the command {:?} for Vault's token {why}", line.program()),
        )
        .with_fix(
            "try it by hand, as this user. It must print the token alone (`vault_token_command`)",
        )
        .unprocessed()
    };
    let spawned = line.command().stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.map_err(|error| failed(format!("cannot be started: {error}")))?;
    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    let work = async { tokio::join!(start_of(stdout), start_of(stderr), child.wait()) };
    let Ok((output, complaint, status)) = timeout(TIME_LIMIT, work).await else {
        kill_all(&child);
        return Err(failed(format!("was killed after {} s", TIME_LIMIT.as_secs())));
    };
    let status = status.map_err(|error| failed(format!("cannot be waited for: {error}")))?;
    if output.len() as u64 >= MAX_OUTPUT {
        return Err(failed(format!("has printed over {} KiB", MAX_OUTPUT / 1024)));
    }
    if !status.success() {
        let complaint = String::from_utf8_lossy(&complaint);
        let words: Vec<_> =
            complaint.split_whitespace().take(MAX_QUOTED_WORDS).map(redact).collect();
        let colon = if words.is_empty() { "" } else { ": " };
        return Err(failed(format!("has ended with {status}{colon}{}", words.join(" "))));
    }
    // Whatever it has printed may be a secret, so none of it is quoted.
    validate(&String::from_utf8_lossy(&output))
        .map_err(|_| failed("has not printed one token".into()))
}

/// The pipe is closed after that much, which ends a command that goes on printing.
async fn start_of(pipe: Option<impl AsyncRead + Unpin>) -> Zeroizing<Vec<u8>> {
    let mut bytes = Zeroizing::new(Vec::new());
    if let Some(pipe) = pipe {
        // What was read before an error is judged like any other output.
        let _ = pipe.take(MAX_OUTPUT).read_to_end(&mut bytes).await;
    }
    bytes
}

fn end(lifetime: Option<Duration>) -> Option<Timestamp> {
    lifetime.map(|lifetime| (SystemTime::now() + lifetime).into())
}

const NAME: &str = "vault-login";
const TIME_LIMIT: Duration = Duration::from_secs(30);
const MAX_OUTPUT: u64 = 16 * 1024;
const MAX_QUOTED_WORDS: usize = 60;

//! The rules that every source's candidate must pass.

use super::generation::Generation;
use crate::error::finding::Finding;
use crate::refresh::follow::Judgement;
use crate::util::time::Timestamp;

/// A generation that has passed them. Nothing else can be published.
pub(crate) struct Admitted(Generation);

impl Admitted {
    pub(super) fn into_generation(self) -> Generation {
        self.0
    }
}

pub(super) fn admit(
    next: Generation,
    current: &Generation,
    judgement: Judgement,
) -> Result<Admitted, Finding> {
    let now = Timestamp::now();
    check_dates(&next, now)?;
    // Once ours has expired, anything that loads is better.
    if now <= current.not_after()
        && let Some(finding) = next.lost_intermediate(current)
    {
        return Err(finding);
    }
    // A leaf from a new intermediate, whose chain may be appended in a moment.
    if judgement == Judgement::Provisional
        && next.intermediates().len() < current.intermediates().len()
        && let Some(finding) = next.unanchored()
    {
        return Err(finding);
    }
    Ok(Admitted(next))
}

pub(super) fn check_dates(generation: &Generation, now: Timestamp) -> Result<(), Finding> {
    generation.date_faults(now).into_iter().next().map_or(Ok(()), Err)
}

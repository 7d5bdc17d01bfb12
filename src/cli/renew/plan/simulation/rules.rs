//! The guarantees of docs/renew.md, each as the rules that the simulation checks.

macro_rules! rules {
    ($($guarantee:literal: $($rule:ident),+;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(super) enum Rule { $($($rule),+),+ }

        /// Each with the number of its guarantee.
        pub(super) const RULES: &[(u8, Rule)] = &[$($(($guarantee, Rule::$rule)),+),+];
    };
}

rules! {
    1: TakesOverTheNamesFirst, WritesWholeSets;
    2: RemovesNoRootOnAGuess, ConfirmsWhatItHasSeen, IssuesWhenDue;
    3: KeepsForeignRoots, KeepsGivenRoots, KeepsRootsThatAChainNeeds;
    4: KeepsTrustNarrow, WritesNoIntermediateForARoot;
    5: TriesEachLeaf, WritesNoRefusedLeaf, WaitsForVaultsVerdict, HasTheRootLoadedFirst;
    6: SignalsForWholeFiles, SignalsAfterAFreshLook, SignalsInItsTurn;
    7: IsHealthyWithValidFiles, IsHealthyWhenServed, IsHealthyWithCurrentCas, StaysHealthyInARenewal;
    8: TakesNoFailureForASignal, KeepsSignalling;
    9: BoundsIssuances, PausesAfterHarm, EndsThePauseWhenForced;
    10: Waits, LetsNothingExpire, TakesAShorterLifetime, FollowsTheRolesUsage, ComesToRest,
        GetsALateRoot, HoldsTheFurtherCas;
    11: RestoresNoRevokedLeaf, RestoresNoRemovedRoot;
}

/// How often each rule's premise has held, so that it could have been broken.
pub(super) struct Checks(pub(super) [u64; RULES.len()]);

impl Checks {
    pub(super) fn new() -> Self {
        Self([0; RULES.len()])
    }

    pub(super) fn require(&mut self, rule: Rule, holds: bool) -> Result<(), Rule> {
        self.0[rule as usize] += 1;
        if holds { Ok(()) } else { Err(rule) }
    }
}

use std::num::NonZero;
use std::thread;

use super::bugs::BUGS;
use super::world::{Violation, World};

#[test]
fn ten_thousand_seeds_break_no_invariant() {
    if let Ok(seed) = std::env::var("FRESHTLS_SEED") {
        return World::new(seed.parse().unwrap(), None, true).play().unwrap();
    }
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        for first in 0..threads {
            scope.spawn(move || {
                for seed in (first as u64..SEEDS).step_by(threads) {
                    if let Err(Violation(invariant, how)) = World::new(seed, None, false).play() {
                        panic!("FRESHTLS_SEED={seed} breaks invariant {invariant}: {how}");
                    }
                }
            });
        }
    });
}

#[test]
fn a_planted_bug_for_each_invariant_is_caught() {
    for bug in BUGS {
        let is_caught = |seed| {
            let outcome = World::new(seed, Some(bug), false).play();
            outcome.is_err_and(|Violation(invariant, _)| invariant == bug as u8)
        };
        assert!((0..SEEDS).any(is_caught), "{bug:?} is not caught");
    }
}

const SEEDS: u64 = 10_000;

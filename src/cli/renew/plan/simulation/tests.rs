use std::num::NonZero;
use std::thread;

use super::bugs::BUGS;
use super::rules::{Checks, RULES, Rule};
use super::world::World;

#[test]
fn a_fleet_under_faults_breaks_no_rule() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    if let Some(seed) = number("FRESHTLS_SEED") {
        return World::new(seed, None, true).play().unwrap();
    }
    let seeds = number("FRESHTLS_SEEDS").unwrap_or(SEEDS);
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let runs: Vec<_> = thread::scope(|scope| {
        let start = |first| scope.spawn(move || play_all((first as u64..seeds).step_by(threads)));
        let running: Vec<_> = (0..threads).map(start).collect();
        running.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let mut faults = Vec::new();
    for (guarantee, rule) in RULES {
        let mut count = 0;
        let mut seeds = Vec::new();
        for (checks, broken) in &runs {
            count += checks.0[*rule as usize];
            seeds.extend(broken.iter().filter(|it| it.1 == *rule).map(|it| it.0));
        }
        println!("{guarantee:2} {count:9} {rule:?}");
        if let Some(seed) = seeds.iter().min() {
            faults.push(format!("{} seeds break {rule:?}: FRESHTLS_SEED={seed}", seeds.len()));
        } else if count < FEWEST_CHECKS {
            faults.push(format!("{rule:?} was put to the test only {count} times"));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn each_planted_bug_is_caught() {
    for (bug, rule) in BUGS {
        let is_caught = |seed| World::new(seed, Some(bug), false).play() == Err(rule);
        assert!((0..SEEDS).any(is_caught), "{bug:?} is not caught");
    }
}

/// Returns the sum of the checks, and each seed that has broken a rule.
fn play_all(seeds: impl Iterator<Item = u64>) -> (Checks, Vec<(u64, Rule)>) {
    let mut sum = Checks::new();
    let mut broken = Vec::new();
    for seed in seeds {
        let mut world = World::new(seed, None, false);
        broken.extend(world.play().err().map(|rule| (seed, rule)));
        for (sum, count) in sum.0.iter_mut().zip(world.checks.0) {
            *sum += count;
        }
    }
    (sum, broken)
}

const SEEDS: u64 = 5_000;
const FEWEST_CHECKS: u64 = 50;

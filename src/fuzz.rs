//! Seeded fuzzing for unit tests: inputs are made by mutating examples.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::{Duration, Instant},
};

use proptest::test_runner::{Config, RngSeed};

const QUICK_CASES: u64 = 5000;
const INTERESTING_BYTES: &[u8] = b"{}[]\",:\\\n \0\x0a\x12\x7f\x80\xe9\xffn1-";

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), ..Config::default() }
}

/// Checks a fixed number of cases, and then further ones for `FUZZ_SECONDS`.
pub fn mutations(examples: &[&[u8]], check: impl Fn(&[u8])) {
    let seconds = std::env::var("FUZZ_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let until = Instant::now() + Duration::from_secs(seconds);
    let cases = (0..).take_while(|case| *case < QUICK_CASES || Instant::now() < until);
    let checked = cases.fold(0, |checked, case| {
        let input = mutate(examples, &mut fastrand::Rng::with_seed(case));
        let outcome = catch_unwind(AssertUnwindSafe(|| check(&input)));
        assert!(outcome.is_ok(), "case {case}: b\"{}\"", input.escape_ascii());
        checked + 1
    });
    println!("{checked} cases");
}

fn mutate(examples: &[&[u8]], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut input = random.choice(examples).unwrap().to_vec();
    for _ in 0..random.usize(1..5) {
        let from = random.usize(..=input.len());
        let to = input.len().min(from + random.choice([0, 0, 1, 1, 4, 1000]).unwrap());
        let other = random.choice(examples).unwrap();
        let with = match random.u8(..4) {
            0 => vec![],
            1 => vec![random.u8(..)],
            2 => vec![*random.choice(INTERESTING_BYTES).unwrap()],
            _ => other
                .iter()
                .skip(random.usize(..other.len()))
                .take(random.usize(..40))
                .copied()
                .collect(),
        };
        input.splice(from..to, with);
    }
    input
}

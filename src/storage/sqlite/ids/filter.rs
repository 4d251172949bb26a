//! A Bloom filter of a run's hashes, which lets most lookups pass the run by. It is never stored.
//!
//! All the bits of a hash lie within one cache line, and the lines are in the order of the hashes.
//! So a probe costs one read of memory, and a filter is filled from front to back as its run is read.

use super::run::HASH_BITS;

/// The bits for each id of a large run, from which the most that fit are chosen. A new id then seems
/// to be in the run one time in 200, in 30, in 10 or in 3.
const LARGE_RUN_BITS: [u64; 4] = [12, 8, 6, 4];
/// With these, it is one time in 750. Small runs are many, and take little memory.
const SMALL_RUN_BITS: u64 = 16;
const SMALL_RUN_IDS: u64 = 1_000_000;
/// Odd multipliers, each of which picks one bit in one word of a line.
const MULTIPLIERS: [u32; 8] = [
    0x9e37_79b1,
    0x85eb_ca77,
    0xc2b2_ae3d,
    0x27d4_eb2f,
    0x1656_67b1,
    0xcc9e_2d51,
    0x1b87_3593,
    0x7feb_352d,
];

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Words([u32; 8]);

/// A hash with its bits, which are the same in every filter.
pub struct Probe {
    pub hash: u64,
    bits: [u32; 8],
}

impl Probe {
    pub fn new(hash: u64) -> Self {
        Self { hash, bits: MULTIPLIERS.map(|odd| 1 << ((hash as u32).wrapping_mul(odd) >> 27)) }
    }
}

pub struct Filter(Vec<Words>);

impl Filter {
    /// The size in bytes that the filter of each run may have, given the runs' numbers of ids in
    /// rising order. If even the thinnest filters do not fit, the largest runs get none.
    pub fn sizes(runs: &[u64], max_bytes: u64) -> Vec<Option<u64>> {
        let with = |large_run_bits| {
            let bits =
                move |ids| if ids <= SMALL_RUN_IDS { SMALL_RUN_BITS } else { large_run_bits };
            runs.iter().map(move |ids| ids * bits(*ids) / 8)
        };
        let bits = LARGE_RUN_BITS.into_iter().find(|bits| with(*bits).sum::<u64>() <= max_bytes);
        let mut total = 0;
        let if_it_fits = |bytes| {
            total += bytes;
            (total <= max_bytes).then_some(bytes)
        };
        with(bits.unwrap_or(LARGE_RUN_BITS[3])).map(if_it_fits).collect()
    }

    pub fn for_small_run(ids: u64) -> Self {
        Self::with_bytes(ids * SMALL_RUN_BITS / 8)
    }

    pub fn with_bytes(bytes: u64) -> Self {
        Self(vec![Words::default(); Self::lines(bytes)])
    }

    fn lines(bytes: u64) -> usize {
        bytes as usize / size_of::<Words>() + 1
    }

    pub fn is_within(&self, bytes: u64) -> bool {
        self.0.len() <= Self::lines(bytes)
    }

    fn line_of(&self, probe: &Probe) -> usize {
        ((u128::from(probe.hash) * self.0.len() as u128) >> HASH_BITS) as usize
    }

    pub fn insert(&mut self, hash: u64) {
        let probe = Probe::new(hash);
        let line = self.line_of(&probe);
        self.0[line].0.iter_mut().zip(probe.bits).for_each(|(word, bit)| *word |= bit);
    }

    pub fn may_contain(&self, probe: &Probe) -> bool {
        let words = self.0[self.line_of(probe)].0.iter();
        words.zip(probe.bits).fold(0, |missing, (word, bit)| missing | bit & !word) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_get_thinner_as_the_log_grows_and_never_pass_their_budget() {
        let sizes = |largest| Filter::sizes(&[1000, 2_000_000, largest], 60 << 20);
        assert_eq!(sizes(8_000_000), [2000, 3_000_000, 12_000_000].map(Some));
        assert_eq!(sizes(50_000_000), [2000, 2_000_000, 50_000_000].map(Some));
        assert_eq!(sizes(900_000_000), [Some(2000), Some(1_000_000), None]);
    }

    #[test]
    fn it_has_every_hash_that_was_inserted_and_few_others() {
        let (mut random, mut filter) = (fastrand::Rng::with_seed(1), Filter::for_small_run(50_000));
        let hashes: Vec<_> = (0..100_000).map(|_| random.u64(..1 << HASH_BITS)).collect();
        let (inserted, others) = hashes.split_at(50_000);
        inserted.iter().for_each(|hash| filter.insert(*hash));
        assert!(inserted.iter().all(|hash| filter.may_contain(&Probe::new(*hash))));
        assert!(others.iter().filter(|hash| filter.may_contain(&Probe::new(**hash))).count() < 100);
    }
}

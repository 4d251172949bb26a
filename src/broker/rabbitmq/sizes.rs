//! Estimates a queue's size in bytes, since AMQP only reports its number of messages.
//!
//! A queue holds the newest messages, so a node adds up the sizes of the last ones that it
//! published. That is exact if it is the only publisher. For messages from other nodes or from
//! earlier runs, it uses the mean size of its recent deliveries.

use std::collections::VecDeque;

const MAX_REMEMBERED: usize = 1 << 17;
/// Each delivery has a weight of `1 / SMOOTHING` in the moving average.
const SMOOTHING: u64 = 8;

#[derive(Default)]
pub(super) struct Sizes {
    /// The sizes of this node's messages that may still be in the queue, oldest first.
    own: VecDeque<u32>,
    own_bytes: u64,
    published: u64,
    delivered_mean: Option<u64>,
}

impl Sizes {
    pub fn publish(&mut self, bytes: usize) {
        self.own.push_back(bytes as u32);
        self.own_bytes += bytes as u64;
        self.published += 1;
        self.keep_newest(MAX_REMEMBERED);
    }

    /// An empty message is a probe or a roll call, which says nothing about the size of events.
    pub fn deliver(&mut self, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let (mean, bytes) = (self.delivered_mean.unwrap_or(bytes as u64), bytes as u64);
        self.delivered_mean = Some((mean * (SMOOTHING - 1) + bytes) / SMOOTHING);
    }

    pub fn published_so_far(&self) -> u64 {
        self.published
    }

    /// Estimates the bytes in a queue. `messages` is its message count, and `published_before` is
    /// the value of [`Self::published_so_far`] just before that count was taken.
    pub fn estimate(&mut self, messages: u64, published_before: u64) -> u64 {
        self.keep_newest((messages + self.published - published_before) as usize);
        let own = self.own.len() as u64;
        let mean = self.delivered_mean.unwrap_or(self.own_bytes / own.max(1));
        self.own_bytes + messages.saturating_sub(own) * mean
    }

    fn keep_newest(&mut self, count: usize) {
        let gone = self.own.drain(..self.own.len().saturating_sub(count));
        self.own_bytes -= gone.map(u64::from).sum::<u64>();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_messages_count_exactly_and_others_by_the_mean() {
        let mut sizes = Sizes::default();
        [1, 20, 300].into_iter().for_each(|bytes| sizes.publish(bytes));
        sizes.deliver(5000);
        assert_eq!([sizes.estimate(3, 3), sizes.estimate(1, 2)], [321, 320]);
        assert_eq!([sizes.estimate(4, 3), sizes.estimate(0, 3)], [10_320, 0]);
    }

    #[test]
    fn empty_messages_do_not_lower_the_mean() {
        let mut sizes = Sizes::default();
        [0, 5000, 0].into_iter().for_each(|bytes| sizes.deliver(bytes));
        assert_eq!(sizes.estimate(2, 0), 10_000);
    }
}

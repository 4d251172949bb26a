//! AMQP tells how many messages a queue holds, and not how many bytes.
//!
//! A queue holds the newest messages, so a node adds up the sizes of the last ones that it published.
//! That is exact for a node that publishes alone. For the messages of other nodes and of earlier
//! runs, it takes the mean of those that it was lately delivered.

use std::collections::VecDeque;

const MAX_REMEMBERED: usize = 1 << 17;
/// A delivery moves the mean by one part in this many.
const SMOOTHING: u64 = 8;

#[derive(Default)]
pub(super) struct Sizes {
    /// Of this node's messages that may still be in the queue, oldest first.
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

    pub fn deliver(&mut self, bytes: usize) {
        let (mean, bytes) = (self.delivered_mean.unwrap_or(bytes as u64), bytes as u64);
        self.delivered_mean = Some((mean * (SMOOTHING - 1) + bytes) / SMOOTHING);
    }

    pub fn published_so_far(&self) -> u64 {
        self.published
    }

    /// The bytes in a queue that held `messages`, when counted after this node had published
    /// `published_before`.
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
}

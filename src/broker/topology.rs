//! The exchanges, queues and bindings, as data. Every exchange is a topic exchange.

use std::{collections::BTreeMap, time::Duration};

pub const WORK_EXCHANGE: &str = "events";
pub const DEAD_EXCHANGE: &str = "events.dlx";
pub const FACTS_EXCHANGE: &str = "facts";
pub const WORK_QUEUE: &str = "events.work";
pub const DEAD_QUEUE: &str = "events.dead";

pub fn subscriber_queue(name: &str) -> String {
    format!("subscriber.{name}")
}

/// Each subscriber's bindings, by its name.
pub type Bindings = BTreeMap<String, Vec<String>>;

#[derive(Clone, Debug)]
pub struct Topology {
    pub queues: Vec<Queue>,
    /// Extra exchanges that are bound to `facts`, each with its binding key.
    pub branches: Vec<(String, String)>,
}

#[derive(Clone, Debug)]
pub struct Queue {
    pub name: String,
    pub exchange: &'static str,
    pub bindings: Vec<String>,
    /// Bindings that an earlier configuration made, and this one does not.
    pub stale_bindings: Vec<String>,
    pub retry_delays: Vec<Duration>,
    pub single_consumer: bool,
    /// No node has declared it before.
    pub is_new: bool,
}

impl Queue {
    fn new(name: &str, exchange: &'static str, binding: &str) -> Self {
        Self {
            name: name.into(),
            exchange,
            bindings: vec![binding.into()],
            stale_bindings: Vec::new(),
            retry_delays: Vec::new(),
            single_consumer: false,
            is_new: false,
        }
    }

    pub fn subscriber(name: &str, bindings: Vec<String>) -> Self {
        let queue = Self::new(&subscriber_queue(name), FACTS_EXCHANGE, "");
        Self { bindings, single_consumer: true, ..queue }
    }
}

impl Topology {
    /// The pipeline's own queues, with no subscriber yet.
    pub fn new(work_retry_delays: Vec<Duration>) -> Self {
        let work = Queue::new(WORK_QUEUE, WORK_EXCHANGE, "events.#");
        let work = Queue { retry_delays: work_retry_delays, ..work };
        Self {
            queues: vec![Queue::new(DEAD_QUEUE, DEAD_EXCHANGE, "#"), work],
            branches: Vec::new(),
        }
    }

    /// The queues that a publish reaches.
    pub(super) fn route<'t>(
        &'t self,
        exchange: &str,
        key: &str,
    ) -> impl Iterator<Item = &'t Queue> {
        self.queues.iter().filter(move |queue| match exchange {
            "" => queue.name == key,
            _ => queue.exchange == exchange && queue.bindings.iter().any(|b| matches(b, key)),
        })
    }
}

/// AMQP's topic match: `*` is one word, and `#` is any number of them.
pub fn matches(binding: &str, key: &str) -> bool {
    let (mut patterns, mut words) = (binding.split('.'), key.split('.'));
    // The backtracking point, in case the last `#` must match one more word.
    let mut fallback = None;
    loop {
        let before = words.clone();
        match (patterns.next(), words.next()) {
            (None, None) => return true,
            (Some("#"), _) => {
                words = before;
                fallback = Some((patterns.clone(), words.clone()));
            }
            (Some(pattern), Some(word)) if pattern == "*" || pattern == word => {}
            _ => {
                let Some((after_hash, rest)) = &mut fallback else { return false };
                if rest.next().is_none() {
                    return false;
                }
                (patterns, words) = (after_hash.clone(), rest.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    fn by_definition(patterns: &[&str], words: &[&str]) -> bool {
        match (patterns, words) {
            ([], _) => words.is_empty(),
            (["#", rest @ ..], _) => (0..=words.len()).any(|n| by_definition(rest, &words[n..])),
            ([pattern, patterns @ ..], [word, words @ ..]) => {
                (*pattern == "*" || pattern == word) && by_definition(patterns, words)
            }
            (_, []) => false,
        }
    }

    proptest! {
        #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn topics_match_as_amqp_defines(
            patterns in prop::collection::vec(prop::sample::select(&["a", "b", "*", "#"][..]), 1..6),
            words in prop::collection::vec(prop::sample::select(&["a", "b", "#"][..]), 1..6),
        ) {
            let matches = super::matches(&patterns.join("."), &words.join("."));
            prop_assert_eq!(matches, by_definition(&patterns, &words));
        }
    }
}

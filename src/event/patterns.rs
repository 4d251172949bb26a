//! CEL's `matches` function, with a cache so that each pattern is compiled once.

use std::{collections::HashMap, sync::Arc};

use cel::{
    ExecutionError, FunctionContext,
    common::{
        types::{CelBool, CelString},
        value::CowVal,
    },
};
use parking_lot::RwLock;
use regex_automata::meta::Regex;

/// A rule can take its pattern from the event, so the number of patterns is unbounded. The cache is
/// cleared when it would exceed this size.
const MAX_BYTES: usize = 32 << 20;
/// Roughly the memory that a pattern uses once it has run, on top of `Regex::memory_usage`.
const SEARCH_BYTES: usize = 64 << 10;

type Compiled = Arc<Option<Regex>>;

#[derive(Default)]
pub(super) struct Patterns(RwLock<Cache>);

#[derive(Default)]
struct Cache {
    by_source: HashMap<String, Compiled>,
    bytes: usize,
}

impl Patterns {
    /// Implements both `text.matches(pattern)` and `matches(text, pattern)`.
    pub fn matches<'context, 'call>(
        &self,
        call: &FunctionContext<'context, 'call>,
    ) -> Result<CowVal<'context, 'call>, ExecutionError> {
        let mut strings = call.this.iter().chain(&call.args).map(|v| v.downcast_ref::<CelString>());
        let (Some(Some(text)), Some(Some(source)), None) =
            (strings.next(), strings.next(), strings.next())
        else {
            return Err(call.error("takes a string and a pattern"));
        };
        match &*self.compiled(source.inner()) {
            Some(pattern) => Ok(CowVal::owned(CelBool::from(pattern.is_match(text.inner())))),
            // The parser's error would quote the pattern, which may come from the event.
            None => Err(call.error("has a pattern that is not valid")),
        }
    }

    fn compiled(&self, source: &str) -> Compiled {
        if let Some(known) = self.0.read().by_source.get(source) {
            return known.clone();
        }
        let compiled = Arc::new(Regex::new(source).ok());
        let own_bytes = compiled.as_ref().as_ref().map_or(0, Regex::memory_usage);
        let bytes = source.len() + own_bytes + SEARCH_BYTES;
        let mut cache = self.0.write();
        if cache.bytes + bytes > MAX_BYTES {
            *cache = Cache::default();
        }
        cache.bytes += bytes;
        cache.by_source.insert(source.into(), compiled.clone());
        compiled
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{Expression, json},
        *,
    };

    #[test]
    fn a_pattern_is_compiled_once_and_the_cache_is_bounded() {
        let patterns = Patterns::default();
        assert!(Arc::ptr_eq(&patterns.compiled(r"\w+"), &patterns.compiled(r"\w+")));
        (0..1000).for_each(|n| drop(patterns.compiled(&n.to_string())));
        assert!(patterns.0.read().by_source.len() <= MAX_BYTES / SEARCH_BYTES);
    }

    #[test]
    fn matches_is_a_method_and_a_function_and_fails_on_what_is_no_pattern() {
        let run = |source| {
            let input = json::compact(r#"{"text":"Größe 42","pattern":"^\\w+ \\d+$"}"#);
            Expression::compile(source, "it").unwrap().render(input.view())
        };
        assert_eq!(run("it.text.matches(it.pattern)").unwrap(), "true");
        assert_eq!(
            run("[matches(it.text, '(?i)grö'), it.text.matches('^4')]").unwrap(),
            "[true,false]"
        );
        assert_eq!(run("it.text.matches('(') || true").unwrap(), "true");
        assert!(run("it.text.matches('(')").unwrap_err().contains("pattern that is not valid"));
        assert!(run("it.matches('a')").unwrap_err().contains("takes a string"));
    }
}

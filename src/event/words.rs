//! The words of an entry, and a filter's `q`.
//!
//! The index stores what this file finds. If that changes, so must the index's version.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use regex_automata::meta::Regex;
use unicode_normalization::UnicodeNormalization;

use super::Entry;

const MAX_QUERY_BYTES: usize = 1024;
/// The terms of a query are the bits of one integer.
const MAX_TERMS: usize = 32;
/// The scripts that are written without spaces, where each character is a word.
const UNSPACED: &str = r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}\p{sc=Tibetan}]&&[\p{L}\p{N}]]";

/// A combining mark belongs to the letter before it.
#[expect(clippy::expect_used, reason = "the pattern is a constant, and a test compiles it")]
static WORD: LazyLock<Regex> = LazyLock::new(|| {
    let spaced = format!(r"[[\p{{L}}\p{{N}}]--{UNSPACED}]");
    Regex::new(&format!(r"{UNSPACED}\p{{M}}*|{spaced}[{spaced}\p{{M}}]*")).expect("a valid pattern")
});

/// A text in the one form that all its spellings share, whatever their case or composition.
#[derive(Default)]
struct Folded(String);

impl Folded {
    fn set(&mut self, text: &str) -> &Self {
        self.0.clear();
        if text.is_ascii() {
            self.0.push_str(text);
            self.0.make_ascii_lowercase();
        } else {
            // The way through upper case joins ß with ss, and ς with σ. İ would keep a dot.
            let lower =
                text.nfc().map(|c| if c == 'İ' { 'i' } else { c }).flat_map(char::to_lowercase);
            self.0.extend(lower.flat_map(char::to_uppercase).flat_map(char::to_lowercase).nfc());
        }
        self
    }

    fn each_word<'a>(&'a self, mut visit: impl FnMut(&'a str)) {
        let text = &self.0;
        // The pattern finds the same in ASCII, but several times slower.
        if text.is_ascii() {
            let mut start = 0;
            for word in text.as_bytes().split(|byte| !byte.is_ascii_alphanumeric()) {
                if !word.is_empty() {
                    visit(&text[start..start + word.len()]);
                }
                start += word.len() + 1;
            }
        } else {
            WORD.find_iter(text).map(|found| &text[found.range()]).for_each(visit);
        }
    }
}

fn words_of(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    Folded::default().set(text).each_word(|word| words.push(word.to_owned()));
    words
}

impl Entry {
    fn each_searched_text(&self, mut visit: impl FnMut(&Folded)) {
        let mut folded = Folded(String::with_capacity(256));
        let mut visit = |text: &str| visit(folded.set(text));
        self.raw.payload.view().each_scalar(&mut visit);
        self.raw.attributes().each_scalar(&mut visit);
        visit(&self.raw.source);
        self.processed.subject.as_deref().into_iter().for_each(visit);
    }

    /// Visits every word that `q` can find it by.
    pub fn each_word(&self, mut visit: impl FnMut(&str)) {
        self.each_searched_text(|text| text.each_word(&mut visit));
    }
}

/// Terms that must all occur. Each is one word, or several side by side in one value.
#[derive(Clone, Debug)]
pub struct WordQuery(Vec<Vec<String>>);

impl WordQuery {
    /// The error completes the sentence "`q`…".
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut terms = Vec::new();
        // Every second part is within quotes, which phones and word processors curl.
        for (index, part) in text.split(['"', '“', '”', '„']).enumerate() {
            for term in part.split(|c: char| index % 2 == 0 && c.is_whitespace()) {
                let words = words_of(term);
                terms.extend((!words.is_empty()).then_some(words));
            }
        }
        if text.len() > MAX_QUERY_BYTES || terms.len() > MAX_TERMS {
            return Err(format!("must be at most {MAX_TERMS} terms, in {MAX_QUERY_BYTES} bytes"));
        }
        if terms.is_empty() {
            return Err("must have a word, which is made of letters and digits".into());
        }
        Ok(Self(terms))
    }

    /// The words of this text, side by side. `None` if it has none.
    pub fn phrase(text: &str) -> Option<Self> {
        let words = words_of(text);
        (!words.is_empty()).then(|| Self(vec![words]))
    }

    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flatten().map(String::as_str)
    }

    /// Tells from an entry's JSON, without parsing it, whether it can match. In ASCII with no `\u`
    /// escape, a word can be spelled in no other way than by its letters.
    pub fn sieve(&self) -> impl FnMut(&str) -> bool + use<> {
        let finders: Vec<_> = self.words().map(|word| Finder::new(word).into_owned()).collect();
        let (escape, mut folded) = (Finder::new(r"\u"), Folded::default());
        move |json| {
            !json.is_ascii() || escape.find(json.as_bytes()).is_some() || {
                let text = folded.set(json).0.as_bytes();
                finders.iter().all(|word| word.find(text).is_some())
            }
        }
    }

    pub(super) fn matches(&self, entry: &Entry) -> bool {
        self.is_among(|visit| entry.each_searched_text(visit))
    }

    pub fn is_in(&self, texts: &[impl AsRef<str>]) -> bool {
        self.is_among(|visit| {
            texts.iter().for_each(|text| visit(Folded::default().set(text.as_ref())))
        })
    }

    fn is_among(&self, each_text: impl FnOnce(&mut dyn FnMut(&Folded))) -> bool {
        let mut missing = (1_u64 << self.0.len()) - 1;
        each_text(&mut |text| {
            let mut words = Vec::new();
            for (index, term) in self.0.iter().enumerate() {
                if missing & 1 << index == 0 || !term.iter().all(|word| text.0.contains(word)) {
                    continue;
                }
                if words.is_empty() {
                    text.each_word(|word| words.push(word));
                }
                if words.windows(term.len()).any(|window| window == term) {
                    missing &= !(1 << index);
                }
            }
        });
        missing == 0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::event::example;

    #[test]
    fn a_query_finds_whole_words_in_any_case_and_script() {
        for (query, text, is_found) in [
            ("4711", "order_4711", true),
            ("4711", "47110", false),
            ("o-4711", "O/4711 shipped", true),
            ("o-4711", "4711-o", false),
            ("declined CARD", "card was declined", true),
            ("\"card declined\"", "card was declined", false),
            ("“card declined”", "Card: declined.", true),
            ("\"card declined", "declined card", false),
            ("東京", "ここは東京都です", true),
            ("東京", "京東", false),
            ("サーバー", "webサーバーが停止", true),
            ("web", "webサーバーが停止", true),
            ("ไทย", "ภาษาไทยง่าย", true),
            ("हिन्दी", "यह हिन्दी है", true),
            ("ह", "यह हिन्दी है", false),
            ("STRASSE", "Straße 1", true),
            ("οδος", "ΟΔΟΣ", true),
            ("istanbul", "İSTANBUL", true),
            ("café", "cafe\u{301}", true),
            ("cafe", "café", false),
            ("b", "a\nb", true),
            ("' OR 1=1 --", "or 1 1", true),
        ] {
            let entry = example(json!({ "text": text }));
            assert_eq!(
                WordQuery::parse(query).unwrap().matches(&entry),
                is_found,
                "{query} in {text}"
            );
        }
    }

    #[test]
    fn values_are_searched_and_names_are_not() {
        let entry = example(json!({ "name": [{ "n": 91.5 }, "card", "declined", true, null] }));
        let finds = |query| WordQuery::parse(query).unwrap().matches(&entry);
        assert_eq!(["91.5", "card declined", "s"].map(finds), [true; 3]);
        assert_eq!(["name", "n", "card-declined", "true", "null", "t"].map(finds), [false; 6]);
        assert!(
            WordQuery::parse("- \"\" *").is_err() && WordQuery::parse(&"a ".repeat(33)).is_err()
        );
    }

    proptest! {
        #![proptest_config(crate::fuzz::seeded(500))]

        #[test]
        fn ascii_is_split_as_the_pattern_would(text in "[\\x00-\\x7f]{0,40}") {
            prop_assert_eq!(words_of(&text), words_of(&format!("{text}—")));
        }
    }

    #[test]
    fn the_sieve_passes_every_spelling_of_a_word() {
        let mut sieve = WordQuery::parse("Straße 4711").unwrap().sieve();
        for json in [r#"["STRASSE\n4711"]"#, r#"[4711,"straße"]"#, r#"["\u0073trasse","4711"]"#] {
            assert!(sieve(json), "{json}");
        }
        assert!(!sieve(r#"["strasse\n4712"]"#));
    }
}

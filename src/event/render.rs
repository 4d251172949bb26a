//! Renders an expression's result as JSON, keeping every digit of the input's numbers.
//!
//! CEL represents a long number as the nearest double. Wherever that double appears in the result,
//! the number's original text is written instead.

use std::collections::{BTreeMap, HashMap};

use cel::Value;
use serde::{Serialize, Serializer, ser::Error};
use serde_json::value::RawValue;

use super::{
    Expression,
    expression::from_json_with,
    json::{JsonRef, Token},
};

/// A double preserves any number with up to this many digits.
const EXACT_DIGITS: usize = 15;
const MAX_NEIGHBOURS: u64 = 64;

impl Expression {
    /// The error holds nothing of `input`.
    pub fn render(&self, input: JsonRef<'_>) -> Result<String, String> {
        let rendered = self.render_with(input, |_, nearest| nearest)?;
        if !numbers(input).any(is_huge) {
            return Ok(rendered);
        }
        // Render again with a much smaller double in place of each huge number. If the result
        // changes, rounding may have affected it too. A substitute of the same magnitude would not
        // reveal `n + 1`, because adding 1 would change neither double.
        let substitute = |number: &str, nearest: f64| {
            if is_huge(number) {
                (((1 << 40) + nearest.to_bits() % (1 << 38)) as f64 + 0.5).copysign(nearest)
            } else {
                nearest
            }
        };
        match self.render_with(input, substitute) {
            Ok(again) if again == rendered => Ok(rendered),
            _ => {
                Err("it would round a number past 64 bits, which it can only pass on as it is"
                    .into())
            }
        }
    }

    fn render_with(
        &self,
        input: JsonRef<'_>,
        double_for: impl Fn(&str, f64) -> f64,
    ) -> Result<String, String> {
        let is_long = |number: &str| number.len() > EXACT_DIGITS || is_huge(number);
        let short = numbers(input).filter(|number| !is_long(number));
        let mut originals: OriginalNumbers<'_> = short
            .filter_map(|number| Some((number.parse::<f64>().ok()?.to_bits(), None)))
            .collect();
        let value = from_json_with(input, &mut |number, nearest| {
            if !is_long(number) {
                return nearest;
            }
            // Different numbers with the same nearest double are given adjacent doubles, so that
            // each can be mapped back to its own text.
            let bits = double_for(number, nearest).clamp(f64::MIN, f64::MAX).to_bits();
            let mut neighbours = (0..MAX_NEIGHBOURS).map(|step| bits.saturating_sub(step));
            let assigned = neighbours
                .find(|bits| *originals.entry(*bits).or_insert(Some(number)) == Some(number));
            if assigned.is_none() {
                originals.insert(bits, None);
            }
            f64::from_bits(assigned.unwrap_or(bits))
        });
        let value = self.evaluate(&self.scope(value))?;
        serde_json::to_string(&Exact(&value, &originals)).map_err(|error| error.to_string())
    }
}

fn numbers(json: JsonRef<'_>) -> impl Iterator<Item = &str> {
    json.tokens()
        .filter_map(|token| if let Token::Number(number) = token { Some(number) } else { None })
}

/// Whether this is an integer that fits neither `i64` nor `u64`, or a number that overflows `f64`.
fn is_huge(number: &str) -> bool {
    if number.contains(['.', 'e', 'E']) {
        number.parse().is_ok_and(f64::is_infinite)
    } else {
        number.parse::<i64>().is_err() && number.parse::<u64>().is_err()
    }
}

/// Maps a double's bits to the number's original text, or to `None` to serialise the double itself.
type OriginalNumbers<'a> = HashMap<u64, Option<&'a str>>;

struct Exact<'a>(&'a Value, &'a OriginalNumbers<'a>);

impl Serialize for Exact<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self(value, originals) = *self;
        match value {
            Value::List(items) => out.collect_seq(items.iter().map(|item| Exact(item, originals))),
            Value::Map(map) => {
                let members = map.map.iter().map(|(k, v)| (k.to_string(), Exact(v, originals)));
                members.collect::<BTreeMap<_, _>>().serialize(out)
            }
            Value::Float(double) if let Some(Some(number)) = originals.get(&double.to_bits()) => {
                serde_json::from_str::<&RawValue>(number).map_err(S::Error::custom)?.serialize(out)
            }
            _ => {
                let unfit = |_| S::Error::custom(format!("JSON has no type {}", value.type_of()));
                value.json().map_err(unfit)?.serialize(out)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::json, *};

    #[test]
    fn a_long_number_is_passed_on_exactly_or_the_expression_fails() {
        let long = r#"{"a":123456789012345678901234567890,"b":-1e400,"c":1772600767.123456789}"#;
        let input = format!(r#"{{"long":{long},"n":2}}"#);
        let run = |source| {
            Expression::compile(source, "it").unwrap().render(json::compact(&input).view())
        };
        assert_eq!(run("it.long").unwrap(), long);
        assert_eq!(run("[it.n * 2, it.long.a > 5, it.long.c * 0]").unwrap(), "[4,true,0.0]");
        let alike = format!("[1{0}1,1{0}2,1.50000000000000000001,1.5]", "0".repeat(30));
        assert_eq!(
            Expression::compile("it", "it").unwrap().render(json::compact(&alike).view()).unwrap(),
            alike
        );
        for source in ["string(it.long.a)", "it.long.a + 1"] {
            assert!(run(source).unwrap_err().contains("would round"), "{source}");
        }
    }
}

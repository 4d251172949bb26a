//! An expression's value as JSON, in which a number of the input keeps all its digits.
//!
//! CEL holds a long number as the nearest double. Where that double comes out again, it is written
//! as it went in.

use std::collections::{BTreeMap, HashMap};

use cel::Value;
use serde::{Serialize, Serializer, ser::Error};
use serde_json::value::RawValue;

use super::{
    Expression, excerpt,
    expression::from_json_with,
    json::{JsonRef, Token},
};

/// A double holds any number of this many digits.
const EXACT_DIGITS: usize = 15;
const MOST_NEIGHBOURS: u64 = 64;

impl Expression {
    pub fn render(&self, input: JsonRef<'_>) -> Result<String, String> {
        let rendered = self.render_with(input, |_, nearest| nearest)?;
        let Some(huge) = numbers(input).find(|number| is_huge(number)) else { return Ok(rendered) };
        // If a much smaller double in its place changes the result, then so may the rounding have.
        // One of its own size would hide that adding 1 does nothing.
        let moved = |number: &str, nearest: f64| match is_huge(number) {
            true => (((1 << 40) + nearest.to_bits() % (1 << 38)) as f64 + 0.5).copysign(nearest),
            false => nearest,
        };
        match self.render_with(input, moved) {
            Ok(again) if again == rendered => Ok(rendered),
            _ => Err(format!(
                "it would round a number past 64 bits, such as {}, which it can only pass on as it is",
                excerpt(huge, 60)
            )),
        }
    }

    fn render_with(
        &self,
        input: JsonRef<'_>,
        double_for: impl Fn(&str, f64) -> f64,
    ) -> Result<String, String> {
        let is_long = |number: &str| number.len() > EXACT_DIGITS || is_huge(number);
        let short = numbers(input).filter(|number| !is_long(number));
        let mut spellings: Spellings<'_> = short
            .filter_map(|number| Some((number.parse::<f64>().ok()?.to_bits(), None)))
            .collect();
        let value = from_json_with(input, &mut |number, nearest| {
            if !is_long(number) {
                return nearest;
            }
            // Numbers that share their nearest double take its neighbours.
            let bits = double_for(number, nearest).clamp(f64::MIN, f64::MAX).to_bits();
            let mut neighbours = (0..MOST_NEIGHBOURS).map(|step| bits.saturating_sub(step));
            let own = neighbours
                .find(|bits| *spellings.entry(*bits).or_insert(Some(number)) == Some(number));
            if own.is_none() {
                spellings.insert(bits, None);
            }
            f64::from_bits(own.unwrap_or(bits))
        });
        let value = self.evaluate(&self.scope(value))?;
        serde_json::to_string(&Exact(&value, &spellings)).map_err(|error| error.to_string())
    }
}

fn numbers(json: JsonRef<'_>) -> impl Iterator<Item = &str> {
    json.tokens()
        .filter_map(|token| if let Token::Number(number) = token { Some(number) } else { None })
}

/// An integer that fits no type of CEL's, or a number past the range of doubles.
fn is_huge(number: &str) -> bool {
    match number.contains(['.', 'e', 'E']) {
        true => number.parse().is_ok_and(f64::is_infinite),
        false => number.parse::<i64>().is_err() && number.parse::<u64>().is_err(),
    }
}

/// By the bits of a double. `None` if it is written as itself.
type Spellings<'a> = HashMap<u64, Option<&'a str>>;

struct Exact<'a>(&'a Value, &'a Spellings<'a>);

impl Serialize for Exact<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self(value, spellings) = *self;
        match value {
            Value::List(items) => out.collect_seq(items.iter().map(|item| Exact(item, spellings))),
            Value::Map(map) => {
                let members = map.map.iter().map(|(k, v)| (k.to_string(), Exact(v, spellings)));
                members.collect::<BTreeMap<_, _>>().serialize(out)
            }
            Value::Float(double) if let Some(Some(number)) = spellings.get(&double.to_bits()) => {
                serde_json::from_str::<&RawValue>(number).map_err(S::Error::custom)?.serialize(out)
            }
            _ => value.json().map_err(S::Error::custom)?.serialize(out),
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

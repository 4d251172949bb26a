//! Says why an expression has failed, without the values that it failed on.
//!
//! The `cel` crate quotes those values. Such an error is kept in a subscriber's status and delivery
//! log, and in the node's log lines, where an erasure of the event could not find it.

use cel::ExecutionError::{self, *};

/// The functions that this crate adds. Their own messages quote no value.
const OWN_FUNCTIONS: [&str; 6] = ["matches", "+", "-", "*", "/", "%"];

/// Every text that it takes from `error` is a type's name, or also stands in `source`.
pub(super) fn describe(error: &ExecutionError, source: &str) -> String {
    match error {
        // A key can also be computed from the event, as in `prices[event.payload.email]`.
        NoSuchKey(key) if source.contains(key.as_str()) => format!("no such key: {key}"),
        NoSuchKey(_) => "no such key".into(),
        FunctionError { function, message } if OWN_FUNCTIONS.contains(&function.as_str()) => {
            format!("{function} {message}")
        }
        FunctionError { function, .. } => format!("{function}() cannot take this value"),
        UnsupportedBinaryOperator(operator, left, right) => {
            format!("cannot {operator} the types {} and {}", left.type_of(), right.type_of())
        }
        ValuesNotComparable(left, right) => {
            format!("cannot compare the types {} and {}", left.type_of(), right.type_of())
        }
        UnsupportedIndex(index, list) => {
            format!("cannot index the type {} by the type {}", list.type_of(), index.type_of())
        }
        UnsupportedKeyType(key) => format!("a key cannot be of the type {}", key.type_of()),
        UnexpectedType { want, .. } => format!("a value is not of the type {want}"),
        DivisionByZero(_) | RemainderByZero(_) => "division by zero".into(),
        Overflow(operator, ..) => format!("{operator} overflows"),
        IndexOutOfBounds(_) => "an index is out of bounds".into(),
        DuplicateKey(_) => "a map has the same key twice".into(),
        NoSuchOverload(_) | UndeclaredReference(_) | InvalidArgumentCount { .. } => {
            error.to_string()
        }
        _ => "it cannot be evaluated on these values".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Expression, json};

    #[test]
    fn an_error_names_its_cause_and_no_value() {
        let input = r#"{"text":"zq(","n":7319,"huge":73190000000000000000000,"list":["zq"]}"#;
        for (source, cause) in [
            ("it.text + 1", "string"),
            ("it.absent", "no such key: absent"),
            ("{'a': 1}[it.text]", "no such key"),
            ("int(it.text)", "int"),
            ("timestamp(it.text)", "timestamp"),
            ("duration(it.text)", "duration"),
            ("'a'.matches(it.text)", "not valid"),
            ("it.text < 1", "string"),
            ("it.n / 0", "zero"),
            ("it.n * 9223372036854775807", "overflows"),
            ("it.list[it.n]", "bounds"),
            ("it.list[it.text]", ""),
            ("{it.list: 1}", ""),
            ("{it.text: 1, it.text: 2}", "twice"),
            ("it.text.all(a, a)", ""),
            ("it.huge + 1", "would round"),
            ("[it.text, type(it.text)]", ""),
            ("optional.of(it.text)", ""),
        ] {
            let expression = Expression::compile(source, "it").unwrap();
            let Err(error) = expression.render(json::compact(input).view()) else {
                assert_eq!(cause, "", "{source}");
                continue;
            };
            assert!(error.contains(cause), "{source}: {error}");
            assert!(!error.contains("zq") && !error.contains("7319"), "{source}: {error}");
        }
    }
}

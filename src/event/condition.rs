//! A filter's `where`: CEL over `event`, as in a rule. Anyone who may read can send one, so its
//! cost is bounded, where a rule's is not.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use cel::common::ast::{CallExpr, Expr, IdedExpr, LiteralValue};
use regex_automata::meta::Regex;

use super::{Entry, Expression, Variable, names::children, rules::event_value};

const MAX_SOURCE_BYTES: usize = 1024;
const MAX_DEPTH: u16 = 24;
/// Of a pattern once it is compiled.
const MAX_PATTERN_BYTES: usize = 256 << 10;
/// The steps of all loops together, on one entry.
const MAX_STEPS: usize = 10_000;
/// One step can go through the whole event, so a large event is given fewer.
const MAX_STEPS_TIMES_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct Condition(Arc<Expression>);

impl fmt::Debug for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Condition")
    }
}

impl PartialEq for Condition {
    fn eq(&self, other: &Self) -> bool {
        self.0.tree() == other.0.tree()
    }
}

impl Condition {
    /// The error completes the sentence "`where`…".
    pub fn compile(source: &str) -> Result<Self, String> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!("must be at most {MAX_SOURCE_BYTES} bytes long"));
        }
        let expression = Expression::compile_to_depth(source, Variable::EVENT.name, MAX_DEPTH)
            .map_err(|cause| format!("is not valid CEL {cause}"))?;
        expression.check_variables(&Variable::EVENT)?;
        check_cost(expression.tree(), &mut false)?;
        Ok(Self(Arc::new(expression)))
    }

    pub(super) fn check_functions(&self) -> Result<(), String> {
        self.0.check_functions(&Variable::EVENT)
    }

    /// An entry on which it fails, or runs out of steps, does not match.
    pub fn holds(&self, entry: &Entry) -> bool {
        let max_steps = MAX_STEPS.min(MAX_STEPS_TIMES_BYTES / entry.size());
        let steps = AtomicUsize::new(0);
        let is_over_budget = || steps.fetch_add(1, Relaxed) >= max_steps;
        let mut scope = self.0.scope(event_value(&entry.raw));
        scope.set_interrupt(&is_over_budget);
        self.0.evaluate_bool(&scope) == Ok(true)
    }
}

/// Refuses what could be costly beyond the step limit.
fn check_cost(node: &IdedExpr, has_list_builder: &mut bool) -> Result<(), String> {
    match &node.expr {
        Expr::Call(call) => check_pattern(call)?,
        Expr::Struct(_) => return Err("must not build a message".into()),
        // Each `map` over the result of another could multiply its size.
        Expr::Comprehension(each)
            if matches!(each.accu_init.expr, Expr::List(_))
                && std::mem::replace(has_list_builder, true) =>
        {
            return Err("may use only one map() or filter(): use exists() or all()".into());
        }
        _ => {}
    }
    children(node).into_iter().try_for_each(|child| check_cost(child, has_list_builder))
}

fn check_pattern(call: &CallExpr) -> Result<(), String> {
    if call.func_name != "matches" {
        return Ok(());
    }
    let Some(Expr::Literal(LiteralValue::String(pattern))) =
        call.args.last().map(|last| &last.expr)
    else {
        return Err("must give matches() its pattern as a string".into());
    };
    let limited = Regex::config().nfa_size_limit(Some(MAX_PATTERN_BYTES));
    match Regex::builder().configure(limited).build(pattern.inner()) {
        Ok(_) => Ok(()),
        Err(error) if error.size_limit().is_some() => Err("has a pattern that is too large".into()),
        Err(_) => Err("has a pattern that is not valid".into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn holds(source: &str, payload: Value) -> bool {
        Condition::compile(source).unwrap().holds(&crate::event::example(payload))
    }

    #[test]
    fn what_fails_or_is_no_boolean_does_not_match() {
        assert!(holds("event.payload.n > 1.5 && type(event.source) == string", json!({ "n": 2 })));
        assert!(holds("event.payload.s.matches(r'^\\w+$')", json!({ "s": "é" })));
        assert!(!holds("!(event.payload.n > 1)", json!({})));
        assert!(!holds("event.payload.n", json!({ "n": 1 })));
    }

    #[test]
    fn loops_share_one_budget_of_steps() {
        let list = |length| json!({ "l": vec![1; length] });
        let nested = "event.payload.l.all(a, event.payload.l.all(b, a == b))";
        assert!(holds(nested, list(90)) && !holds(nested, list(110)));
        assert!(holds("size(event.payload.l.filter(a, a == 1)) == 900", list(900)));
    }

    #[test]
    fn what_is_costly_or_can_never_match_is_refused() {
        for (source, cause) in [
            ("payload.n > 1", "begin with event"),
            ("event.subject == 'a'", "an event has id"),
            ("event.payload.l.all(a, b)", "names b"),
            ("event.type ==", "line 1"),
            ("[1].map(a, [a, a]).map(a, a + a) == []", "only one map()"),
            ("event.type.matches(event.source)", "as a string"),
            ("event.type.matches('(')", "not valid"),
            (r"event.type.matches(r'\w{900}')", "too large"),
            (&format!("1{} > 0", "+1".repeat(60)), "limit"),
            (&format!("{}true{}", "(".repeat(500), ")".repeat(500)), "not valid CEL"),
            (&" ".repeat(1025), "1024 bytes"),
        ] {
            let error = Condition::compile(source).unwrap_err();
            assert!(error.contains(cause), "{source}: {error}");
        }
    }
}

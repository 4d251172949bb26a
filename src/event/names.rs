//! Finds the names in an expression that nothing defines. Such an expression would fail on every
//! event, so a rule would match nothing in silence.

use cel::{
    Env,
    common::ast::{CallExpr, EntryExpr, Expr, IdedExpr},
};

/// The one variable that an expression is given.
pub struct Variable {
    pub name: &'static str,
    members: &'static [&'static str],
    /// What the variable is, with its article.
    described: &'static str,
}

impl Variable {
    pub const EVENT: Self = Self {
        name: "event",
        members: &["id", "timestamp", "source", "type", "payload", "attributes"],
        described: "an event",
    };
    pub const FACT: Self = Self {
        name: "fact",
        members: &[
            "log",
            "seq",
            "kind",
            "id",
            "occurredAt",
            "payload",
            "subject",
            "source",
            "classification",
            "tags",
            "attributes",
            "traceparent",
        ],
        described: "a fact",
    };

    fn unknown(&self, name: &str) -> String {
        let ours = self.name;
        format!("names {name}, which is not known: begin with {ours}, as in {ours}.payload.total")
    }
}

/// The parts of an expression that lie directly within it.
pub(super) fn children(node: &IdedExpr) -> Vec<&IdedExpr> {
    match &node.expr {
        Expr::Select(select) => vec![&select.operand],
        Expr::Call(call) => call.target.as_deref().into_iter().chain(&call.args).collect(),
        Expr::Comprehension(each) => {
            vec![&each.iter_range, &each.accu_init, &each.loop_cond, &each.loop_step, &each.result]
        }
        Expr::List(list) => list.elements.iter().collect(),
        Expr::Map(map) => {
            let entries = map.entries.iter().filter_map(|entry| match &entry.expr {
                EntryExpr::MapEntry(entry) => Some([&entry.key, &entry.value]),
                EntryExpr::StructField(_) => None,
            });
            entries.flatten().collect()
        }
        Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => Vec::new(),
    }
}

/// Checks variables, and the members of ours.
pub(super) struct NameCheck<'a> {
    env: &'a Env,
    variable: &'a Variable,
    loop_variables: Vec<&'a str>,
}

impl<'a> NameCheck<'a> {
    pub fn new(env: &'a Env, variable: &'a Variable) -> Self {
        Self { env, variable, loop_variables: Vec::new() }
    }

    /// The error completes a sentence that begins with the name of the setting.
    pub fn visit(&mut self, node: &'a IdedExpr) -> Result<(), String> {
        match &node.expr {
            Expr::Ident(name) => self.check_name(name)?,
            Expr::Select(select) => self.check_member(&select.operand, &select.field)?,
            // The target of `optional.of(…)` is a namespace, and no variable.
            Expr::Call(call) if is_namespaced(self.env, call) => {
                return call.args.iter().try_for_each(|argument| self.visit(argument));
            }
            Expr::Comprehension(each) => {
                self.visit(&each.iter_range)?;
                let outer = self.loop_variables.len();
                let variables = [&each.iter_var, &each.accu_var].into_iter().chain(&each.iter_var2);
                self.loop_variables.extend(variables.map(String::as_str));
                children(node).into_iter().skip(1).try_for_each(|part| self.visit(part))?;
                self.loop_variables.truncate(outer);
                return Ok(());
            }
            _ => {}
        }
        children(node).into_iter().try_for_each(|child| self.visit(child))
    }

    fn check_name(&self, name: &str) -> Result<(), String> {
        let is_type = self.env.types().find_type(name).is_some();
        let is_known = name == self.variable.name || is_type || self.loop_variables.contains(&name);
        if is_known { Ok(()) } else { Err(self.variable.unknown(name)) }
    }

    fn check_member(&self, operand: &IdedExpr, member: &str) -> Result<(), String> {
        let Variable { name, members, described } = self.variable;
        let is_ours = matches!(&operand.expr, Expr::Ident(found) if found == name)
            && !self.loop_variables.contains(name);
        if is_ours && !members.contains(&member) {
            return Err(format!(
                "names {name}.{member}, but {described} has {}",
                members.join(", ")
            ));
        }
        Ok(())
    }
}

fn is_namespaced(env: &Env, call: &CallExpr) -> bool {
    let Some(Expr::Ident(namespace)) = call.target.as_ref().map(|target| &target.expr) else {
        return false;
    };
    env.function(&format!("{namespace}.{}", call.func_name)).is_some()
}

/// Checks that each function exists, and that the function `type` does not stand for the member.
pub(super) fn check_functions(
    env: &Env,
    variable: &Variable,
    node: &IdedExpr,
) -> Result<(), String> {
    match &node.expr {
        Expr::Ident(name) if name == "type" => return Err(variable.unknown(name)),
        Expr::Call(call) => {
            let name = call.func_name.as_str();
            let is_operator = !name.starts_with(char::is_alphabetic);
            if !(is_operator
                || name == "matches"
                || env.function(name).is_some()
                || is_namespaced(env, call))
            {
                return Err(format!("calls {name}(), and there is no such function"));
            }
        }
        _ => {}
    }
    children(node).into_iter().try_for_each(|child| check_functions(env, variable, child))
}

#[cfg(test)]
mod tests {
    use super::{super::Expression, *};

    fn check(source: &str, variable: &Variable) -> Result<(), String> {
        Expression::checked(source, variable).map(drop)
    }

    #[test]
    fn an_unknown_variable_member_or_function_is_refused() {
        for (source, variable, cause) in [
            ("payload.total > 5", Variable::EVENT, "begin with event"),
            ("type == 'deploy'", Variable::EVENT, "begin with event"),
            ("event.payload.status == failed", Variable::EVENT, "names failed"),
            ("event.subject", Variable::EVENT, "an event has id"),
            ("event.type.lower() == 'a'", Variable::EVENT, "calls lower()"),
            ("{'a': event.payload}", Variable::FACT, "begin with fact"),
            ("[fact.type]", Variable::FACT, "a fact has log"),
        ] {
            let error = check(source, &variable).unwrap_err();
            assert!(error.contains(cause), "{source}: {error}");
        }
    }

    #[test]
    fn what_cel_and_its_macros_define_is_known() {
        for source in [
            "has(event.payload.a) && size(event.type) + 1 > -2 ? event.id in ['a'] : !true",
            "event.payload.l.filter(a, a.matches('b')).map(event, event.other).exists_one(b, b)",
            "type(event.payload.a) in [bool, bytes, double, int, list, map, null_type, string, uint]",
            "timestamp(event.timestamp).getHours() > 1 && event.type.startsWith('a')",
            "event.type.contains('a') || event.type.endsWith('b') || event.payload['a'].all(a, a)",
            "event.payload.?a.orValue(optional.of(1).value())",
        ] {
            assert_eq!(check(source, &Variable::EVENT), Ok(()), "{source}");
        }
    }
}

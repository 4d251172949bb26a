//! Arithmetic on mixed numeric types. CEL rejects it, but JSON has only one number type, and a
//! sender's `200` may be `200.5` in the next event.

use cel::{
    Context, ExecutionError,
    common::{
        ast::{EntryExpr, Expr, IdedEntryExpr, IdedExpr, operators},
        types::{CelDouble, CelInt, CelUInt},
        value::{CowVal, Val},
    },
};

use super::function::Function;

#[derive(Clone, Copy, PartialEq)]
enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

/// Each operator, its function name in CEL, and the name of our replacement. Ours are not valid
/// identifiers, so an expression cannot call them directly.
const OPERATORS: [(Operator, &str, &str); 5] = [
    (Operator::Add, operators::ADD, "+"),
    (Operator::Subtract, operators::SUBSTRACT, "-"),
    (Operator::Multiply, operators::MULTIPLY, "*"),
    (Operator::Divide, operators::DIVIDE, "/"),
    (Operator::Remainder, operators::MODULO, "%"),
];

pub(super) fn add_functions(root: &mut Context<'static, 'static>) -> Result<(), String> {
    for (operator, _, name) in OPERATORS {
        let function: Function = Box::new(move |call| {
            let [left, right] = &call.args[..] else { return Err(call.error("takes two values")) };
            let result = operator.apply_mixed(left.as_ref(), right.as_ref());
            let result = result.or_else(|| operator.apply_builtin(left.as_ref(), right.as_ref()));
            result
                .unwrap_or_else(|| Err(call.error("is not defined on these values")))
                .map(CowVal::Owned)
        });
        root.add_function(name, function).map_err(|error| error.to_string())?;
    }
    Ok(())
}

/// Makes an expression call our functions in place of CEL's operators.
pub(super) fn replace_operators(expression: &mut IdedExpr) {
    match &mut expression.expr {
        Expr::Call(call) => {
            // `map` and `filter` append to a list, which CEL does in place only with its own `+`.
            let is_on_list = call.args.iter().any(|arg| matches!(arg.expr, Expr::List(_)));
            let known = OPERATORS.iter().find(|(_, name, _)| *name == call.func_name);
            if let Some((.., ours)) = known.filter(|_| !is_on_list) {
                call.func_name = (*ours).into();
            }
            call.target
                .as_deref_mut()
                .into_iter()
                .chain(&mut call.args)
                .for_each(replace_operators);
        }
        Expr::Comprehension(each) => {
            let parts = [&mut each.iter_range, &mut each.accu_init, &mut each.loop_cond];
            parts
                .into_iter()
                .chain([&mut each.loop_step, &mut each.result])
                .for_each(replace_operators);
        }
        Expr::List(list) => list.elements.iter_mut().for_each(replace_operators),
        Expr::Map(map) => {
            for IdedEntryExpr { expr, .. } in &mut map.entries {
                if let EntryExpr::MapEntry(entry) = expr {
                    [&mut entry.key, &mut entry.value].into_iter().for_each(replace_operators);
                }
            }
        }
        Expr::Select(select) => replace_operators(&mut select.operand),
        Expr::Unspecified | Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) => {}
    }
}

type Outcome<'v> = Option<Result<Box<dyn Val + 'v>, ExecutionError>>;

impl Operator {
    fn apply_builtin<'v>(self, left: &(dyn Val + 'v), right: &(dyn Val + 'v)) -> Outcome<'v> {
        let result = match self {
            Self::Add => left.as_adder()?.add(right),
            Self::Subtract => left.as_subtractor()?.sub(right),
            Self::Multiply => left.as_multiplier()?.mul(right),
            Self::Divide => left.as_divider()?.div(right),
            Self::Remainder => left.as_modder()?.modulo(right),
        };
        Some(result.map(CowVal::into_owned))
    }

    /// Returns `None` unless both operands are numbers and either one is a double or they mix
    /// signed and unsigned. CEL's own operators handle the rest.
    fn apply_mixed<'v>(self, left: &dyn Val, right: &dyn Val) -> Outcome<'v> {
        let signed =
            |value: &dyn Val| value.downcast_ref::<CelInt>().map(|n| i128::from(*n.inner()));
        let unsigned =
            |value: &dyn Val| value.downcast_ref::<CelUInt>().map(|n| i128::from(*n.inner()));
        let double = |value: &dyn Val| value.downcast_ref::<CelDouble>().map(|n| *n.inner());
        if let Some((a, b)) =
            signed(left).zip(unsigned(right)).or(unsigned(left).zip(signed(right)))
        {
            return self.apply_integers(a, b).map(Ok);
        }
        double(left).or(double(right))?;
        let number = |value| double(value).or(signed(value).or(unsigned(value)).map(|n| n as f64));
        let (a, b) = (number(left)?, number(right)?);
        Some(Ok(Box::new(CelDouble::from(match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            Self::Remainder => a % b,
        }))))
    }

    fn apply_integers<'v>(self, a: i128, b: i128) -> Option<Box<dyn Val + 'v>> {
        let result = match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Divide => a.checked_div(b),
            Self::Remainder => a.checked_rem(b),
        }?;
        Some(match i64::try_from(result) {
            Ok(signed) => Box::new(CelInt::from(signed)),
            Err(_) => Box::new(CelUInt::from(u64::try_from(result).ok()?)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Expression, json};

    fn run(source: &str) -> Result<String, String> {
        let input =
            r#"{"whole":200,"half":200.5,"round":200.0,"huge":18446744073709551615,"all":[1,2.5]}"#;
        Expression::compile(source, "it").unwrap().render(json::compact(input).view())
    }

    #[test]
    fn numbers_of_any_kinds_can_be_mixed() {
        for (source, result) in [
            ("it.whole * 1.5 > 250.0", "true"),
            ("it.half * 2 > 250", "true"),
            (
                "[it.half + 1, 1 - it.half, it.whole / 16.0, it.round % 3]",
                "[201.5,-199.5,12.5,2.0]",
            ),
            ("it.huge - 1", "18446744073709551614"),
            ("{'all': it.all.map(n, n * 2).filter(n, n + 0.5 > 1)}.all", "[2,5.0]"),
            ("it.round == 200 && it.whole in [200.0] && it.all.exists_one(n, n - 1 == 0)", "true"),
        ] {
            assert_eq!(run(source).as_deref(), Ok(result), "{source}");
        }
    }

    #[test]
    fn what_cel_defines_is_as_cel_defines_it() {
        for (source, result) in [
            ("[it.whole / 16, it.whole % 16, 9007199254740993 + 2]", "[12,8,9007199254740995]"),
            ("'a' + string(it.whole + 1)", r#""a201""#),
            ("it.all + it.all + [3]", "[1,2.5,1,2.5,3]"),
            (
                "timestamp('2026-01-01T00:00:00Z') + duration('1h') > timestamp('2026-01-01T00:30:00Z')",
                "true",
            ),
        ] {
            assert_eq!(run(source).as_deref(), Ok(result), "{source}");
        }
        for source in
            ["it.whole / 0", "9223372036854775807 + 1", "it.huge + 1", "'a' * 2", "it.whole + 'a'"]
        {
            assert!(run(source).is_err(), "{source}");
        }
    }
}

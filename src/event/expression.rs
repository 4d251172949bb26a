//! CEL expressions over JSON, for classification rules and webhook bodies.

use std::{
    borrow::Cow,
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use cel::{
    Context, Env,
    common::{
        ast::IdedExpr,
        types::{
            CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelUInt,
        },
        value::Val,
    },
};

use super::{
    Variable, arithmetic, evaluation_error,
    function::Function,
    json::{JsonRef, Token, Tokens},
    names::{self, NameCheck},
    patterns::Patterns,
};

/// The default of the `cel` crate.
const MAX_DEPTH: u16 = 96;
static STANDARD: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

/// A compiled expression of one variable.
pub struct Expression {
    source: Box<str>,
    tree: IdedExpr,
    variable: &'static str,
    root: Context<'static, 'static>,
}

impl Expression {
    /// The error gives the line and column of a syntax error.
    pub fn compile(source: &str, variable: &'static str) -> Result<Self, String> {
        Self::compile_to_depth(source, variable, MAX_DEPTH)
    }

    /// The parser takes much stack for each level of nesting.
    pub(super) fn compile_to_depth(
        source: &str,
        variable: &'static str,
        depth: u16,
    ) -> Result<Self, String> {
        let env = STANDARD.clone();
        let mut tree =
            env.parser().max_recursion_depth(depth).parse(source).map_err(|failure| {
                let errors = failure.errors.iter().take(1);
                let messages =
                    errors.map(|e| format!("at line {}, column {}: {}", e.pos.0, e.pos.1, e.msg));
                messages.collect::<String>()
            })?;
        let (mut root, patterns) = (Context::with_env(env), Patterns::default());
        let matches: Function = Box::new(move |call| patterns.matches(call));
        root.add_function("matches", matches).map_err(|error| error.to_string())?;
        arithmetic::add_functions(&mut root)?;
        arithmetic::replace_operators(&mut tree);
        Ok(Self { source: source.into(), tree, variable, root })
    }

    /// Like [`Self::compile`], but it also refuses every name that nothing defines. The error
    /// completes a sentence that begins with the name of the setting.
    pub fn checked(source: &str, variable: &Variable) -> Result<Self, String> {
        let expression = Self::compile(source, variable.name)
            .map_err(|cause| format!("is not valid CEL {cause}"))?;
        expression.check_variables(variable)?;
        expression.check_functions(variable)?;
        Ok(expression)
    }

    pub(super) fn check_functions(&self, variable: &Variable) -> Result<(), String> {
        names::check_functions(&STANDARD, variable, &self.tree)
    }

    pub(super) fn check_variables(&self, variable: &Variable) -> Result<(), String> {
        NameCheck::new(&STANDARD, variable).visit(&self.tree)
    }

    pub(super) fn tree(&self) -> &IdedExpr {
        &self.tree
    }

    /// Binds the variable. Any expression of the same variable can be run in the scope.
    pub(super) fn scope<'v>(&'v self, value: Box<dyn Val + 'v>) -> Context<'v, 'v> {
        let mut scope = self.root.new_inner_scope();
        scope.add_variable_as_val(self.variable, value);
        scope
    }

    pub(super) fn evaluate_bool(&self, scope: &Context<'_, '_>) -> Result<bool, String> {
        match self.evaluate(scope)? {
            cel::Value::Bool(value) => Ok(value),
            other => Err(format!("gave a {}, not true or false", other.type_of())),
        }
    }

    /// The error holds nothing of the values that the expression was given.
    pub(super) fn evaluate(&self, scope: &Context<'_, '_>) -> Result<cel::Value, String> {
        scope.resolve(&self.tree).map_err(|error| evaluation_error::describe(&error, &self.source))
    }
}

pub(super) fn text<'v>(text: impl Into<Cow<'v, str>>) -> Box<dyn Val + 'v> {
    Box::new(CelString::from(text.into()))
}

pub(super) fn object<'v>(
    members: impl IntoIterator<Item = (&'v str, Box<dyn Val + 'v>)>,
) -> Box<dyn Val + 'v> {
    let members = members.into_iter().map(|(name, value)| (CelMapKey::from(name), value));
    Box::new(CelMap::from(members.collect::<HashMap<_, _>>()))
}

pub(super) fn from_json(json: JsonRef<'_>) -> Box<dyn Val + '_> {
    from_json_with(json, &mut |_, nearest| nearest)
}

/// Chooses the double for a number that is not a 64-bit integer, given the number's text and the
/// nearest double.
type ToDouble<'a, 'v> = &'a mut dyn FnMut(&'v str, f64) -> f64;

pub(super) fn from_json_with<'v>(
    json: JsonRef<'v>,
    to_double: ToDouble<'_, 'v>,
) -> Box<dyn Val + 'v> {
    read(&mut json.tokens(), to_double).unwrap_or_else(|| Box::new(CelNull))
}

/// Reads the next value, or returns `None` at the end of the enclosing object or array.
fn read<'v>(tokens: &mut Tokens<'v>, to_double: ToDouble<'_, 'v>) -> Option<Box<dyn Val + 'v>> {
    Some(match tokens.next()? {
        Token::Object => {
            let mut members = HashMap::with_capacity(7);
            while let Token::Text(name) = tokens.next()? {
                members.insert(CelMapKey::String(name.decode().into()), read(tokens, to_double)?);
            }
            Box::new(CelMap::from(members))
        }
        Token::Array => Box::new(CelList::from(
            std::iter::from_fn(|| read(tokens, to_double)).collect::<Vec<_>>(),
        )),
        Token::End => return None,
        Token::Text(string) => text(string.decode()),
        Token::Number(number) => match (number.parse::<i64>(), number.parse::<u64>()) {
            (Ok(signed), _) => Box::new(CelInt::from(signed)),
            (_, Ok(unsigned)) => Box::new(CelUInt::from(unsigned)),
            _ => Box::new(CelDouble::from(to_double(number, number.parse().ok()?))),
        },
        Token::Bool(value) => Box::new(CelBool::from(value)),
        Token::Null => Box::new(CelNull),
    })
}

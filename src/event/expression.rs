//! CEL expressions over JSON, for classification rules and webhook bodies.

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use cel::{
    Context, Env, ExecutionError, FunctionContext, Program,
    common::{
        types::{
            CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelUInt,
        },
        value::{CowVal, Val},
    },
};

use super::{
    json::{JsonRef, Token, Tokens},
    patterns::Patterns,
};

/// A function that borrows its arguments, where the other forms would copy them.
type Function = Box<
    dyn for<'context, 'call> Fn(
            &mut FunctionContext<'context, 'call>,
        ) -> Result<CowVal<'context, 'call>, ExecutionError>
        + Send
        + Sync,
>;

/// A compiled expression of one variable.
pub struct Expression {
    program: Program,
    variable: &'static str,
    root: Context<'static, 'static>,
}

impl Expression {
    /// The error gives the line and column of a syntax error.
    pub fn compile(source: &str, variable: &'static str) -> Result<Self, String> {
        let env = Arc::new(Env::stdlib());
        let program = env.compile(source).map_err(|failure| {
            let errors = failure.errors.iter().take(1);
            let placed =
                errors.map(|e| format!("at line {}, column {}: {}", e.pos.0, e.pos.1, e.msg));
            placed.collect::<String>()
        })?;
        let (mut root, patterns) = (Context::with_env(env), Patterns::default());
        let matches: Function = Box::new(move |call| patterns.matches(call));
        root.add_function("matches", matches).map_err(|error| error.to_string())?;
        Ok(Self { program, variable, root })
    }

    /// Binds the variable. Any expression of the same variable can be run in the scope.
    pub(super) fn scope<'v>(&'v self, value: Box<dyn Val + 'v>) -> Context<'v, 'v> {
        let mut scope = self.root.new_inner_scope();
        scope.add_variable_as_val(self.variable, value);
        scope
    }

    pub(super) fn holds(&self, scope: &Context<'_, '_>) -> Result<bool, String> {
        match self.program.execute(scope).map_err(|error| error.to_string())? {
            cel::Value::Bool(holds) => Ok(holds),
            other => Err(format!("gave a {}, not true or false", other.type_of())),
        }
    }

    /// The expression's value for `input`, as JSON.
    pub fn render(&self, input: JsonRef<'_>) -> Result<String, String> {
        let scope = self.scope(from_json(input));
        let value = self.program.execute(&scope).map_err(|error| error.to_string())?;
        value.json().map(|json| json.to_string()).map_err(|error| error.to_string())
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
    read(&mut json.tokens()).unwrap_or_else(|| Box::new(CelNull))
}

/// The next value, or `None` at the end of the one that encloses it.
fn read<'v>(tokens: &mut Tokens<'v>) -> Option<Box<dyn Val + 'v>> {
    Some(match tokens.next()? {
        Token::Object => {
            let mut members = HashMap::with_capacity(7);
            while let Token::Text(name) = tokens.next()? {
                members.insert(CelMapKey::String(name.decode().into()), read(tokens)?);
            }
            Box::new(CelMap::from(members))
        }
        Token::Array => {
            Box::new(CelList::from(std::iter::from_fn(|| read(tokens)).collect::<Vec<_>>()))
        }
        Token::End => return None,
        Token::Text(string) => text(string.decode()),
        Token::Number(number) => match (number.parse::<i64>(), number.parse::<u64>()) {
            (Ok(signed), _) => Box::new(CelInt::from(signed)),
            (_, Ok(unsigned)) => Box::new(CelUInt::from(unsigned)),
            _ => Box::new(CelDouble::from(number.parse::<f64>().ok()?)),
        },
        Token::Bool(value) => Box::new(CelBool::from(value)),
        Token::Null => Box::new(CelNull),
    })
}

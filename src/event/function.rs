//! The form in which our own functions are added to CEL.

use cel::{ExecutionError, FunctionContext, common::value::CowVal};

/// A CEL function that borrows its arguments. The crate's other function signatures copy them.
pub(super) type Function = Box<
    dyn for<'context, 'call> Fn(
            &mut FunctionContext<'context, 'call>,
        ) -> Result<CowVal<'context, 'call>, ExecutionError>
        + Send
        + Sync,
>;

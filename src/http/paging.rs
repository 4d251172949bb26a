//! The query parameters of routes that answer in pages.

use std::ops::RangeInclusive;

use garde::Validate;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::{
    event::{MAX_SEQ, Seq},
    storage::Order,
};

#[derive(Deserialize, Validate, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct PageSize {
    /// A page size from 1 to 1000
    #[garde(range(min = 1, max = 1000))]
    #[param(minimum = 1, maximum = 1000, default = 100)]
    pub limit: usize,
}

impl Default for PageSize {
    fn default() -> Self {
        Self { limit: 100 }
    }
}

/// For a listing that is sorted by text.
#[derive(Deserialize, Validate, IntoParams)]
#[garde(allow_unvalidated)]
#[into_params(parameter_in = Query)]
pub struct TextCursor {
    /// The last name, id or subject that you have, as the page before gave it in `next`
    #[serde(default)]
    pub after: String,
}

#[derive(Clone, Copy, Default, Deserialize, Validate, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SeqBounds {
    /// The last seq that you have, to page oldest first; 0 for the start
    #[garde(range(max = MAX_SEQ))]
    #[param(value_type = Option<u64>)]
    pub after: Option<Seq>,
    /// A seq to page back from
    #[garde(range(max = MAX_SEQ))]
    #[param(value_type = Option<u64>)]
    pub before: Option<Seq>,
}

impl SeqBounds {
    pub fn range(self) -> RangeInclusive<Seq> {
        self.after.unwrap_or(0) + 1..=self.before.unwrap_or(MAX_SEQ).saturating_sub(1)
    }

    pub fn order(self) -> Order {
        if self.after.is_some() { Order::OldestFirst } else { Order::NewestFirst }
    }
}

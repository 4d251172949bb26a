//! The least, the greatest and the sum of some numbers.

use serde::Serialize;

use crate::event::json::JsonRef;

/// Integers stay exact, which a double is not past 2^53.
#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
pub(super) enum Number {
    Integer(i128),
    Double(f64),
}

impl Number {
    pub fn of(value: JsonRef<'_>) -> Option<Self> {
        let double = || value.as_f64().filter(|double| double.is_finite()).map(Self::Double);
        value.get().parse().ok().map(Self::Integer).or_else(double)
    }

    fn as_f64(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Double(double) => double,
        }
    }

    fn is_below(self, other: Self) -> bool {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a < b,
            _ => self.as_f64() < other.as_f64(),
        }
    }

    fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) if a.checked_add(b).is_some() => {
                Self::Integer(a + b)
            }
            _ => Self::Double(self.as_f64() + other.as_f64()),
        }
    }
}

/// All are null until there is a number.
#[derive(Clone, Copy, Default)]
pub(super) struct Figures {
    pub min: Option<Number>,
    pub max: Option<Number>,
    pub sum: Option<Number>,
}

impl Figures {
    pub fn add(&mut self, number: Number) {
        self.min = self.min.filter(|min| min.is_below(number)).or(Some(number));
        self.max = self.max.filter(|max| number.is_below(*max)).or(Some(number));
        self.sum = Some(self.sum.map_or(number, |sum| sum.plus(number)));
    }
}

//! Counts by time and key, within a bound on memory.

use foldhash::HashMap;
use jiff::Timestamp;

use super::figures::{Figures, Number};
use crate::{
    event::{Entry, Grouping, MemberPath},
    http::Problem,
    storage::log::index::{Rows, Tally},
};

const MAX_ROWS: usize = 10_000;
/// Of the keys of all rows together.
const MAX_KEY_BYTES: usize = 4 << 20;

#[derive(Clone, Default)]
pub(super) struct Cell {
    pub count: u64,
    pub figures: Figures,
}

/// By the start of the step, in milliseconds since 1970.
type Series = HashMap<i64, Cell>;

#[derive(Clone, Default)]
pub(super) struct Table {
    step_millis: Option<i64>,
    by: Grouping,
    value: Option<MemberPath>,
    keyed: HashMap<String, Series>,
    keyless: Series,
    rows: usize,
    key_bytes: usize,
}

impl Table {
    pub fn new(step_millis: Option<i64>, by: Grouping, value: Option<MemberPath>) -> Self {
        Self { step_millis, by, value, ..Self::default() }
    }

    /// By time, and then by key.
    pub fn sorted(&self) -> Vec<(i64, Option<&str>, &Cell)> {
        let keyed = self.keyed.iter().map(|(key, series)| (Some(&**key), series));
        let all = keyed.chain([(None, &self.keyless)]);
        let mut rows: Vec<_> = all
            .flat_map(|(key, series)| series.iter().map(move |(start, cell)| (*start, key, cell)))
            .collect();
        rows.sort_unstable_by_key(|(start, key, _)| (*start, *key));
        rows
    }

    fn start_of(&self, time: Timestamp) -> i64 {
        let Some(step) = self.step_millis else { return 0 };
        let millis =
            time.as_second() * 1000 + i64::from(time.subsec_nanosecond().div_euclid(1_000_000));
        millis - millis.rem_euclid(step)
    }

    fn add(
        &mut self,
        start: i64,
        key: Option<&str>,
        count: u64,
        number: Option<Number>,
    ) -> Result<(), Problem> {
        let series = match key {
            None => &mut self.keyless,
            Some(key) => match self.keyed.get_mut(key) {
                Some(series) => series,
                None => self.keyed.entry(key.into()).or_default(),
            },
        };
        let cell = series.entry(start).or_insert_with(|| {
            self.rows += 1;
            self.key_bytes += key.map_or(0, str::len);
            Cell::default()
        });
        cell.count += count;
        number.into_iter().for_each(|number| cell.figures.add(number));
        if self.rows > MAX_ROWS || self.key_bytes > MAX_KEY_BYTES {
            return Err(Problem::bad_request(format!(
                "the answer would have more than {MAX_ROWS} rows, or 4 MiB of keys: narrow the filter, or \
                 use a longer step or another by"
            )));
        }
        Ok(())
    }
}

impl Tally for Table {
    type Error = Problem;

    fn reads_content(&self) -> bool {
        self.value.is_some() || matches!(self.by, Grouping::Path(_))
    }

    fn add_entry(&mut self, entry: &Entry) -> Result<(), Problem> {
        let number = self.value.as_ref().and_then(|path| Number::of(path.find(entry)?));
        let start = self.start_of(entry.raw.timestamp);
        self.by.keys_of(entry).try_for_each(|key| self.add(start, key.as_deref(), 1, number))
    }

    /// Counts by place first, which is much cheaper than by name.
    fn add_rows(&mut self, rows: &Rows<'_>) -> Result<(), Problem> {
        let is_by_subject = matches!(self.by, Grouping::Subject);
        let mut counts = HashMap::default();
        for row in &rows.rows {
            let place = if is_by_subject { row.subject } else { row.labels };
            counts.entry((self.start_of(row.time), place)).or_insert((row, 0)).1 += 1;
        }
        for ((start, _), (row, count)) in counts {
            let mut keys = self.by.keys_among(rows.labels(row.labels), rows.subjects[row.subject]);
            keys.try_for_each(|key| self.add(start, key, count, None))?;
        }
        Ok(())
    }
}

//! Finds the end of a stretch of keys whose rows cannot be read.

use crate::storage::sqlite::database::is_damage;

/// So many keys are tried one by one, which passes over no intact row between two damaged ones.
const SINGLE_STEPS: u64 = 10_000;

/// The first key after `failed`, and up to `last`, from which `read` meets no damage. A read also
/// fails from every unused key before a damaged row, and retention leaves millions of those. So a
/// long stretch is crossed in growing steps.
pub(super) fn first_readable(
    mut failed: u64,
    last: u64,
    mut read: impl FnMut(u64) -> rusqlite::Result<()>,
) -> rusqlite::Result<Option<u64>> {
    let mut is_readable = |key| match read(key) {
        Err(error) if is_damage(&error) => Ok(false),
        outcome => outcome.map(|()| true),
    };
    let start = failed;
    let mut readable = loop {
        if failed >= last {
            return Ok(None);
        }
        let key =
            failed.saturating_add((failed - start).saturating_sub(SINGLE_STEPS).max(1)).min(last);
        if is_readable(key)? {
            break key;
        }
        failed = key;
    };
    while readable - failed > 1 {
        let middle = failed.midpoint(readable);
        *if is_readable(middle)? { &mut readable } else { &mut failed } = middle;
    }
    Ok(Some(readable))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_any_stretch_is_found_in_few_reads() {
        for end in [6, 200, 10_006, 77_777, 1 << 40, u64::MAX] {
            let mut reads = 0;
            let found = first_readable(5, 1 << 50, |key| {
                reads += 1;
                if key < end {
                    Err(crate::storage::sqlite::database::damaged(std::fmt::Error))
                } else {
                    Ok(())
                }
            });
            assert_eq!(found.unwrap(), Some(end).filter(|end| *end <= 1 << 50));
            assert!(reads < SINGLE_STEPS + 100);
        }
    }
}

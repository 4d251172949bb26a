//! A restored log is a branch of the log that was backed up. It may lack entries that readers have
//! seen, and it uses their seqs again. So it has an id of its own, and remembers its ancestors.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::event::Seq;

/// The serialised form is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ancestor {
    pub log: Uuid,
    /// The last seq that the branch shares with this ancestor.
    pub through: Seq,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lineage {
    pub id: Uuid,
    /// The oldest ancestor comes first.
    pub ancestors: Vec<Ancestor>,
}

impl Lineage {
    /// Makes the lineage of a log that is related to no other.
    pub fn unrelated() -> Self {
        Self { id: Uuid::new_v4(), ancestors: Vec::new() }
    }

    /// Makes the lineage of a branch that has this log's entries up to `head`.
    pub fn branch_at(&self, head: Seq) -> Self {
        let parent = Ancestor { log: self.id, through: head };
        let shared =
            |ancestor: &Ancestor| Ancestor { through: ancestor.through.min(head), ..*ancestor };
        let ancestors = self.ancestors.iter().map(shared).chain([parent]).collect();
        Self { id: Uuid::new_v4(), ancestors }
    }

    /// Returns the id of the oldest ancestor, which all branches of one log have in common.
    pub fn root(&self) -> Uuid {
        self.ancestors.first().map_or(self.id, |oldest| oldest.log)
    }

    /// Returns the id that the log had when the entry `seq` was appended. Facts carry this id, so
    /// a fact is the same before and after a restore.
    pub fn log_of(&self, seq: Seq) -> Uuid {
        let ancestor = self.ancestors.iter().find(|ancestor| seq <= ancestor.through);
        ancestor.map_or(self.id, |ancestor| ancestor.log)
    }

    /// Returns the last seq that means the same in `log` and in this log, or `None` if `log` is
    /// neither this log nor an ancestor.
    pub fn shared_with(&self, log: Uuid) -> Option<Seq> {
        if log == self.id {
            return Some(Seq::MAX);
        }
        let ancestor = self.ancestors.iter().rfind(|ancestor| ancestor.log == log);
        ancestor.map(|ancestor| ancestor.through)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_shares_with_each_ancestor_only_what_every_branch_between_them_kept() {
        let first = Lineage::unrelated();
        let second = first.branch_at(100);
        let third = second.branch_at(150);
        assert_eq!([100, 101, 151].map(|seq| third.log_of(seq)), [first.id, second.id, third.id]);
        assert_eq!([first.id, second.id].map(|log| third.shared_with(log)), [Some(100), Some(150)]);

        let shorter = third.branch_at(80);
        assert_eq!([80, 81].map(|seq| shorter.log_of(seq)), [first.id, shorter.id]);
        assert_eq!([first.id, third.id].map(|log| shorter.shared_with(log)), [Some(80); 2]);
        assert_eq!(shorter.root(), first.id);
        assert_eq!(second.shared_with(third.id), None);
    }
}

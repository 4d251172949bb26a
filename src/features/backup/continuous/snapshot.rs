//! The slow half of a checkpoint. It runs beside the commits of new entries, so that it adds nothing
//! to the backup's lag.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    Source,
    changes::Changes,
    error::Result,
    format::{EntryFile, Lines, Object},
    journal::Journal,
    parts::PartWriter,
    tidy::Tidy,
};
use crate::{
    event::{ERASED_TYPE, Filter, Seq},
    features::{backup::sections::Sections, erasure},
    storage::{StoreError, log::LogRead},
};

const NOTICES_PER_PAGE: usize = 100;

/// What the backup has when a snapshot begins.
pub(super) struct Basis {
    pub files: Vec<EntryFile>,
    pub parts: Vec<Object>,
    pub erased_through: Seq,
    /// The files have the log up to this seq.
    pub head: Seq,
    /// Whether the snapshot may lack what the store cannot read, though the backup may still have it.
    pub may_lose: bool,
}

pub(super) struct Snapshot {
    /// These take the place of the first `replaced_files` files.
    pub files: Vec<EntryFile>,
    pub replaced_files: usize,
    pub erased_through: Seq,
    pub lines: Lines,
    pub changes: Changes,
    pub duration: Duration,
}

impl Snapshot {
    /// Returns `None` if `give_up` has ended the work.
    pub async fn take(
        source: Arc<Source>,
        journal: Arc<Journal>,
        basis: Basis,
        give_up: CancellationToken,
    ) -> Result<Option<Self>> {
        let started = Instant::now();
        let mut writer =
            Sections::new(&*source.store, PartWriter::new(journal.clone(), &basis.parts));
        // The notices are read before the retention mark. So if retention has taken a notice, the
        // mark is past the entries that the notice lists, and the files lose those altogether.
        let read = give_up.run_until_cancelled(async {
            let erased = erased_seqs(&source, basis.erased_through, basis.head).await?;
            Changes::write_all(&mut writer, source.queues.as_deref())
                .await
                .map(|changes| (erased, changes))
        });
        let Some((erased, changes)) = read.await.transpose()? else { return Ok(None) };
        if !writer.losses.is_empty() {
            let lacks = writer.losses.join(", ");
            tracing::error!(lacks, "the store is damaged, and a part of it cannot be backed up");
            if !basis.may_lose {
                return Err(StoreError::Damaged(format!(
                    "{lacks}. The backup keeps its older copy of them, and writes no checkpoint"
                ))
                .into());
            }
        }
        let lines = writer.sink.finish().await?;

        // This comes last, because `entries/` has both the old and the new files until the commit.
        let trimmed = changes.marks.trimmed.through;
        let tidy = Tidy { trimmed, erased: erased.into(), file_bytes: source.file_bytes };
        let files = tidy.run(&journal, &basis.files, &give_up).await?;
        let (replaced_files, erased_through) = (basis.files.len(), basis.head);
        Ok(files.map(|files| Self {
            files,
            replaced_files,
            erased_through,
            lines,
            changes,
            duration: started.elapsed(),
        }))
    }
}

/// Returns the rising seqs that the notices of erasures list, from after `cursor` up to `head`.
async fn erased_seqs(source: &Source, mut cursor: Seq, head: Seq) -> Result<Vec<Seq>> {
    let notices = Filter { types: vec![ERASED_TYPE.into()], ..Filter::default() };
    let (reader, mut seqs) = (source.readers.reader(notices), Vec::new());
    while cursor < head {
        cursor = match reader.read(cursor + 1..=head, NOTICES_PER_PAGE).await? {
            LogRead::Entries { entries, through } => {
                seqs.extend(entries.iter().flat_map(|notice| erasure::announced_seqs(notice)));
                through
            }
            LogRead::Trimmed(through) | LogRead::Damaged(through) => through,
        };
    }
    seqs.sort_unstable();
    Ok(seqs)
}

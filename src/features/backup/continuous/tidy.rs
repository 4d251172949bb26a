//! Rewrites the files in `entries/`: it drops what retention has taken, erases what an erasure has
//! erased, and merges small files. It works from the files themselves, since the store may have
//! trimmed their entries by then.

use std::{
    io::{self, Write},
    sync::Arc,
};

use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use super::{
    error::Result,
    format::{EntryFile, encoder, lines_of, seq_of},
    journal::Journal,
    log_copy::weight,
};
use crate::event::{Entry, Seq};

/// Small files are merged once this many follow each other.
const MERGE_FILES: usize = 16;

#[derive(Clone)]
pub(super) struct Tidy {
    pub trimmed: Seq,
    /// The seqs are rising.
    pub erased: Arc<[Seq]>,
    pub file_bytes: u64,
}

impl Tidy {
    /// Returns the files that take the place of `files`. The old objects stay in the bucket. At
    /// `give_up` it returns `None`, but never amid an upload, which could leave an unknown file.
    pub async fn run(
        &self,
        journal: &Journal,
        files: &[EntryFile],
        give_up: &CancellationToken,
    ) -> Result<Option<Vec<EntryFile>>> {
        let mut tidied = Vec::new();
        for group in self.groups(files) {
            match group {
                [file] if !self.is_outdated(file) => tidied.push(file.clone()),
                _ if give_up.is_cancelled() => return Ok(None),
                _ => tidied.extend(self.rewrite(journal, group).await?),
            }
        }
        Ok(Some(tidied))
    }

    /// Each group becomes one file. Files that retention has taken whole are in no group.
    fn groups<'a>(&self, files: &'a [EntryFile]) -> Vec<&'a [EntryFile]> {
        let files = &files[files.partition_point(|file| file.last <= self.trimmed)..];
        let size = |file: &EntryFile| weight(file.object.bytes, file.text_bytes);
        let is_small = |file: &EntryFile| size(file) < self.file_bytes / 4;
        let mut groups = Vec::new();
        for mut run in files.chunk_by(|a, b| is_small(a) && is_small(b)) {
            let limit = if run.len() >= MERGE_FILES { self.file_bytes } else { 0 };
            while !run.is_empty() {
                let mut total = 0;
                let fitting = run.iter().take_while(|file| {
                    total += size(file);
                    total <= limit
                });
                let group;
                (group, run) = run.split_at(fitting.count().max(1));
                groups.push(group);
            }
        }
        groups
    }

    fn is_outdated(&self, file: &EntryFile) -> bool {
        let next_erased = self.erased.get(self.erased.partition_point(|seq| *seq < file.first));
        file.first <= self.trimmed || next_erased.is_some_and(|seq| *seq <= file.last)
    }

    async fn rewrite(&self, journal: &Journal, group: &[EntryFile]) -> Result<Option<EntryFile>> {
        let Some((first, last)) = group.first().zip(group.last()) else { return Ok(None) };
        let mut contents = Vec::new();
        for file in group {
            contents.push(file.object.read(&journal.bucket).await?);
        }
        let this = self.clone();
        let (content, text_bytes) =
            tokio::task::spawn_blocking(move || this.join(&contents)).await??;
        let first = first.first.max(self.trimmed + 1);
        let file = EntryFile::new(first, last.last, text_bytes, &content);
        journal.upload(&file.object, content.into()).await?;
        Ok(Some(file))
    }

    /// Returns the new content, and the size of its text.
    fn join(&self, contents: &[Bytes]) -> io::Result<(Vec<u8>, u64)> {
        let (mut out, mut text_bytes) = (encoder()?, 0);
        for content in contents {
            for line in lines_of(content)? {
                let mut line = line?;
                let Some(seq) = seq_of(&line).filter(|seq| *seq > self.trimmed) else { continue };
                if self.erased.binary_search(&seq).is_ok() {
                    line = Entry::from_json(line)?.erased().json().to_string();
                }
                line.push('\n');
                out.write_all(line.as_bytes())?;
                text_bytes += line.len() as u64;
            }
        }
        Ok((out.finish()?, text_bytes))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::{btree_set, vec},
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::{super::format::compress, *};
    use crate::event::example;

    fn entry(seq: Seq) -> Entry {
        let mut entry = example(serde_json::json!({ "n": seq }));
        entry.renumber(seq);
        entry
    }

    proptest! {
        #![proptest_config(Config { cases: 50, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn the_groups_hold_each_entry_above_the_mark_once_and_erased_if_it_was(
            counts in vec(1..8_u64, 1..60),
            trimmed in 0..100_u64,
            erased in btree_set(1..200_u64, 0..10),
            file_bytes in 100..8000_u64,
        ) {
            let (mut files, mut contents, mut head) = (Vec::new(), Vec::new(), 0);
            for count in counts {
                let text: String = (head + 1..=head + count).map(|seq| format!("{}\n", entry(seq).json())).collect();
                let content = compress(text.as_bytes()).unwrap();
                files.push(EntryFile::new(head + 1, head + count, text.len() as u64, &content));
                contents.push(Bytes::from(content));
                head += count;
            }
            let tidy = Tidy { trimmed, erased: erased.iter().copied().collect(), file_bytes };
            let mut found = Vec::new();
            for group in tidy.groups(&files) {
                let place = files.iter().position(|file| *file == group[0]).unwrap();
                let content = match group {
                    [file] if !tidy.is_outdated(file) => contents[place].to_vec(),
                    _ => tidy.join(&contents[place..place + group.len()]).unwrap().0,
                };
                let entries = lines_of(&content).unwrap().map(|line| Entry::from_json(line.unwrap()).unwrap());
                found.extend(entries.map(|entry| (entry.seq(), entry.processed.erased)));
            }
            let expected = (trimmed + 1..=head).map(|seq| (seq, erased.contains(&seq)));
            prop_assert_eq!(found, Vec::from_iter(expected));
        }
    }
}

//! The stored format of a continuous backup. Each stream has three folders:
//!
//! - `entries/` has the log above the retention mark, as JSON lines in zstd frames.
//! - `parts/` has lines of an export, for everything else, compressed the same way.
//! - `commits/` has the journal, which says which of those objects make up the backup.
//!
//! No object is ever changed. A commit has a number, and is created only if that number is free.
//! A checkpoint is a commit that lists everything, and each later commit adds what has changed.

use std::{
    io::{self, BufRead, BufReader, Write},
    time::Duration,
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Bucket,
    error::{BucketError, Result},
};
use crate::{
    event::{Seq, json},
    features::backup::line::{FORMAT, Header},
    runtime::outage::OpenError,
};

pub(super) const COMMITS: &str = "commits";
pub(super) const ENTRIES: &str = "entries";
pub(super) const PARTS: &str = "parts";
pub(super) const EXTENSION: &str = ".jsonl.zst";
const COMPRESSION_LEVEL: i32 = 1;

/// An object in `entries/` or `parts/`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Object {
    pub name: String,
    pub bytes: u64,
    /// The XXH3 of the object. It is unknown only for an object that a damaged journal has lost.
    pub checksum: Option<u64>,
}

impl Object {
    /// The name has a random part, so that an owner that has been replaced can neither overwrite
    /// nor delete an object of its successor.
    pub fn new(folder: &str, label: &str, content: &[u8]) -> Self {
        let name = format!("{folder}/{label}{:016x}{EXTENSION}", Uuid::new_v4().as_u64_pair().1);
        Self { name, bytes: content.len() as u64, checksum: Some(xxh3_64(content)) }
    }

    pub async fn read(&self, bucket: &Bucket) -> Result<Bytes> {
        let content = bucket.get(&self.name).await?;
        let (found, expected) = (content.len() as u64, self.bytes);
        if found < expected {
            Err(bucket.damaged(&self.name, format!("is cut short, to {found} of {expected} bytes")))
        } else if self.checksum.is_some_and(|checksum| checksum != xxh3_64(&content)) {
            Err(bucket.damaged(&self.name, "has been altered: its checksum does not match"))
        } else {
            Ok(content)
        }
    }
}

/// An object in `entries/`. It has every entry from `first` to `last` that the store could read.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct EntryFile {
    pub first: Seq,
    pub last: Seq,
    pub text_bytes: u64,
    pub object: Object,
}

impl EntryFile {
    pub fn new(first: Seq, last: Seq, text_bytes: u64, content: &[u8]) -> Self {
        let object = Object::new(ENTRIES, &format!("{first:020}-{last:020}-"), content);
        Self { first, last, text_bytes, object }
    }

    /// Describes a file by its name alone.
    pub fn of_name(name: String, bytes: u64) -> Option<Self> {
        let mut seqs = name.strip_prefix(ENTRIES)?.strip_prefix('/')?.split('-').map(str::parse);
        let (first, last) = (seqs.next()?.ok()?, seqs.next()?.ok()?);
        Some(Self { first, last, text_bytes: 0, object: Object { name, bytes, checksum: None } })
    }
}

/// What every commit says, even one that only shows that its owner lives.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Stamp {
    pub number: u64,
    /// Identifies the store that has written the commit.
    pub owner: String,
    /// Another store may take over if no commit follows within this time.
    #[serde(with = "humantime_serde")]
    pub lease: Duration,
    /// A random id for the backup's content. It is nil until the first checkpoint.
    pub revision: Uuid,
    /// The number of the newest checkpoint.
    pub checkpoint: Option<u64>,
    /// The numbers of the commits by which the latest owners took over. These are not deleted: each
    /// has the number that the owner before would use next, and so keeps that owner out.
    pub claims: Vec<u64>,
}

/// What a commit adds to the backup. A checkpoint adds it to nothing.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Change {
    pub header: Header,
    /// The files have been erased as every notice of an erasure up to this seq asks.
    pub erased_through: Seq,
    #[serde(default)]
    pub copied: Copied,
    pub files: Vec<EntryFile>,
    /// The compressed entries that follow the files, and that no earlier commit has.
    #[serde(skip)]
    pub entries: Bytes,
    /// Only a checkpoint has a snapshot.
    pub snapshot: Option<Lines>,
    /// What has changed since the commit before, or since the snapshot.
    pub lines: Lines,
}

/// How far the commit's owner has copied what is numbered in its own store. A restore does not need it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Copied {
    /// The id of the newest message of the embedded queues that has been looked at.
    pub messages: u64,
    pub audit: Seq,
}

/// Compressed lines of an export. The commit itself holds those that follow the last part.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Lines {
    pub parts: Vec<Object>,
    #[serde(skip)]
    pub rest: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Commit {
    pub stamp: Stamp,
    pub change: Option<Change>,
}

/// A commit's object is the XXH3 of the rest in 8 little-endian bytes, the format's number in one
/// byte, and then four byte strings as postcard writes them: the compressed JSON of the commit,
/// `Change::entries`, and `Lines::rest` of the snapshot and of the change.
impl Commit {
    pub fn name(number: u64) -> String {
        format!("{COMMITS}/{number:020}")
    }

    pub fn number_of(name: &str) -> Option<u64> {
        name.strip_prefix(COMMITS)?.strip_prefix('/')?.parse().ok()
    }

    pub fn encode(&self) -> io::Result<Bytes> {
        let json = compress(json::to_string(self).as_bytes())?;
        let change = self.change.as_ref();
        let entries = change.map(|change| &*change.entries);
        let snapshot = change.and_then(|change| Some(&*change.snapshot.as_ref()?.rest));
        let strings = [Some(&*json), entries, snapshot, change.map(|change| &*change.lines.rest)];
        let strings = strings.map(|string| serde_bytes::Bytes::new(string.unwrap_or_default()));
        let body = postcard::to_vec(&(FORMAT as u8, strings)).map_err(io::Error::other)?;
        Ok([&xxh3_64(&body).to_le_bytes(), &*body].concat().into())
    }

    pub async fn read(bucket: &Bucket, number: u64) -> Result<Self> {
        let name = Self::name(number);
        let object = bucket.get(&name).await?;
        let body = match object.split_first_chunk() {
            Some((checksum, body)) if u64::from_le_bytes(*checksum) == xxh3_64(body) => body,
            _ => return Err(bucket.damaged(&name, "is cut short or has been altered")),
        };
        match body.split_first() {
            Some((format, _)) if usize::from(*format) > FORMAT => {
                let newer = OpenError::newer_format(bucket.url(), usize::from(*format), FORMAT);
                Err(BucketError::NotOurs(newer.to_string()))
            }
            body => body
                .and_then(|(_, strings)| Self::decode(strings))
                .filter(|commit| commit.stamp.number == number)
                .ok_or_else(|| bucket.damaged(&name, "is not the commit of that number")),
        }
    }

    fn decode(strings: &[u8]) -> Option<Self> {
        let [json, entries, snapshot_rest, rest]: [&[u8]; 4] =
            postcard::from_bytes(strings).ok()?;
        let mut commit: Self = serde_json::from_slice(&zstd::decode_all(json).ok()?).ok()?;
        if let Some(change) = &mut commit.change {
            [change.entries, change.lines.rest] = [entries, rest].map(Bytes::copy_from_slice);
            if let Some(snapshot) = &mut change.snapshot {
                snapshot.rest = Bytes::copy_from_slice(snapshot_rest);
            }
        }
        Some(commit)
    }
}

pub(super) fn encoder() -> io::Result<zstd::Encoder<'static, Vec<u8>>> {
    let mut encoder = zstd::Encoder::new(Vec::new(), COMPRESSION_LEVEL)?;
    encoder.include_checksum(true)?;
    Ok(encoder)
}

/// Makes one frame, or nothing of no text. Frames can be joined by joining their bytes.
pub(super) fn compress(text: &[u8]) -> io::Result<Vec<u8>> {
    if text.is_empty() {
        return Ok(Vec::new());
    }
    let mut encoder = encoder()?;
    encoder.set_pledged_src_size(Some(text.len() as u64))?;
    encoder.write_all(text)?;
    encoder.finish()
}

/// Compresses on a thread that may block.
pub(super) async fn compress_aside(text: Vec<u8>) -> Result<Vec<u8>> {
    if text.is_empty() {
        return Ok(text);
    }
    Ok(tokio::task::spawn_blocking(move || compress(&text)).await??)
}

pub(super) fn lines_of(frames: &[u8]) -> io::Result<impl Iterator<Item = io::Result<String>>> {
    let decoder = (!frames.is_empty()).then(|| zstd::Decoder::with_buffer(frames)).transpose()?;
    Ok(decoder.into_iter().flat_map(|decoder| BufReader::with_capacity(1 << 17, decoder).lines()))
}

/// Reads an entry's seq from the start of its JSON.
pub(super) fn seq_of(entry: &str) -> Option<Seq> {
    entry.strip_prefix(r#"{"seq":"#)?.split_once(',')?.0.parse().ok()
}

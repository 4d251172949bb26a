-- This is only ever applied to an empty file. An older store is copied into such a file.
DROP TABLE events;

-- The log, except for records. `src/storage/sqlite/log/block.rs` describes `bytes`.
-- The ranges of two blocks never overlap.
CREATE TABLE blocks (
    last_seq  INTEGER PRIMARY KEY,
    first_seq INTEGER NOT NULL,
    is_sealed INTEGER NOT NULL, -- false for a small commit that has not been compressed yet
    bytes     BLOB NOT NULL
) STRICT;
CREATE INDEX unsealed_blocks ON blocks (last_seq) WHERE NOT is_sealed;

-- A record's entry has a row of its own, because it is read alone and can outlive retention.
CREATE TABLE record_entries (
    seq            INTEGER PRIMARY KEY,
    id             BLOB NOT NULL,
    record_kind    TEXT,    -- null once the entry is erased
    record_id      TEXT,
    record_deleted INTEGER, -- set some time after the record is deleted, so that a listing skips it
    entry          TEXT NOT NULL
) STRICT;
CREATE INDEX entries_by_record ON record_entries (record_kind, record_id, seq DESC)
    WHERE record_kind IS NOT NULL;
CREATE INDEX entries_by_unmarked_record ON record_entries (record_kind, record_id, seq DESC)
    WHERE record_kind IS NOT NULL AND record_deleted IS NULL;

-- The keys of 128 segments form a shelf, so that new keys are written to few pages in a long log.
DROP TABLE segment_keys;
CREATE TABLE segment_keys (
    shelf   INTEGER NOT NULL,
    key     INTEGER NOT NULL,
    segment INTEGER NOT NULL,
    PRIMARY KEY (shelf, key, segment)
) STRICT, WITHOUT ROWID;

-- The index of ids, which can be rebuilt from the log. `src/storage/sqlite/ids/run.rs` describes it.
CREATE TABLE id_runs (
    number         INTEGER PRIMARY KEY,
    seed           INTEGER NOT NULL,
    first_seq      INTEGER NOT NULL,
    last_seq       INTEGER NOT NULL,
    purged_through INTEGER NOT NULL,
    ids            INTEGER NOT NULL,
    bucket_bits    INTEGER NOT NULL
) STRICT;
CREATE TABLE id_buckets (key INTEGER PRIMARY KEY, bytes BLOB NOT NULL) STRICT;

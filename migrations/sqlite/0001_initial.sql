-- The log. `entry` is the JSON that readers are given.
CREATE TABLE events (
    seq         INTEGER PRIMARY KEY,
    id          BLOB NOT NULL UNIQUE,
    record_kind TEXT,
    record_id   TEXT,
    entry       TEXT NOT NULL
) STRICT;
CREATE INDEX events_by_record ON events (record_kind, record_id, seq DESC)
    WHERE record_kind IS NOT NULL;

-- The search index, which follows the log a segment at a time.
CREATE TABLE segments (
    number   INTEGER PRIMARY KEY,
    postings BLOB NOT NULL
) STRICT;
CREATE TABLE segment_keys (
    key     INTEGER NOT NULL,
    segment INTEGER NOT NULL,
    PRIMARY KEY (key, segment)
) STRICT, WITHOUT ROWID;

-- Small values that only move forward: the log's id, the relay's cursor, the totals.
CREATE TABLE state (
    key     TEXT PRIMARY KEY,
    version INTEGER NOT NULL,
    value   TEXT NOT NULL
) STRICT;

CREATE TABLE audit (
    seq  INTEGER PRIMARY KEY,
    fact TEXT NOT NULL
) STRICT;

CREATE TABLE dead_letters (
    id        BLOB NOT NULL UNIQUE,
    queue     TEXT NOT NULL,
    reason    TEXT NOT NULL,
    error     TEXT NOT NULL,
    attempts  INTEGER NOT NULL,
    parked_at INTEGER NOT NULL, -- milliseconds since 1970
    headers   TEXT NOT NULL,
    body      BLOB NOT NULL
) STRICT;
CREATE INDEX dead_letters_by_queue ON dead_letters (queue, id);
CREATE INDEX dead_letters_by_reason ON dead_letters (reason, id);

-- The queues. Ids are never reused, because a consumer remembers the last one that it took.
CREATE TABLE messages (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    queue      TEXT NOT NULL,
    due        INTEGER NOT NULL, -- 0 when ready; else when a retry joins its queue, in milliseconds
    properties TEXT NOT NULL,
    body       BLOB NOT NULL
) STRICT;
CREATE INDEX messages_by_queue ON messages (queue, due);

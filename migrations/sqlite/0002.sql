-- When the line was added, in milliseconds since 1970. Null in a line of format 1.
ALTER TABLE audit ADD COLUMN added_at INTEGER;

-- Set some time after a record is deleted, on all its versions, so that a listing need not read them.
ALTER TABLE events ADD COLUMN record_deleted INTEGER;
CREATE INDEX events_by_unmarked_record ON events (record_kind, record_id, seq DESC)
    WHERE record_kind IS NOT NULL AND record_deleted IS NULL;

-- What subscribers keep beside the log: facts that it no longer has, facts to send again, and attempts.
CREATE TABLE subscriber_lists (
    list       TEXT NOT NULL,
    subscriber BLOB NOT NULL,
    position   INTEGER NOT NULL,
    lane       INTEGER, -- a hash of a kept fact's subject
    body       TEXT NOT NULL,
    UNIQUE (list, subscriber, position)
) STRICT;
CREATE INDEX subscriber_lists_by_lane ON subscriber_lists (subscriber, lane, position)
    WHERE lane IS NOT NULL;

-- The two parts of each index segment's summary. One of another version is rebuilt from the log.
CREATE TABLE segment_columns (number INTEGER PRIMARY KEY, version INTEGER NOT NULL, bytes BLOB NOT NULL) STRICT;
CREATE TABLE segment_words (number INTEGER PRIMARY KEY, version INTEGER NOT NULL, bytes BLOB NOT NULL) STRICT;

-- Format 1 did not overwrite what it deleted, so the first erasure has to rewrite such a file.
INSERT INTO state SELECT 'needs-vacuum', 0, 'true' WHERE EXISTS (SELECT 1 FROM state);

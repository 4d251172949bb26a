-- When the line was added, in milliseconds since 1970. Null in a line of format 1.
ALTER TABLE audit ADD COLUMN added_at INTEGER;

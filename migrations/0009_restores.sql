-- A dump restores this value into a new table, whose own oid differs. That is how a restore is noticed.
ALTER TABLE leadership ADD table_oid oid NOT NULL DEFAULT 0;
UPDATE leadership SET table_oid = tableoid;

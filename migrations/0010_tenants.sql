-- Work lost to evictions, output that cannot fill the disk, and Jobs that back off.

-- JSON from before NUL was refused may hold one, which `jsonb` cannot. A plain cast would then fail
-- the whole statement for that one row.
CREATE FUNCTION lenient_jsonb(json_text text) RETURNS jsonb LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN replace(replace(json_text, '\\', '\u005c'), '\u0000', ' ')::jsonb;

-- Set for a run that was evicted: the time from its last checkpoint, or its start, to its eviction.
ALTER TABLE claim_history ADD lost_ms bigint;
UPDATE claim_history h
SET lost_ms = date_part('epoch', (eviction->>'at')::timestamptz - placed_at) * 1000
WHERE eviction IS NOT NULL
  AND NOT EXISTS (SELECT FROM pods WHERE uid = h.pod AND attempt = h.attempt AND outcome = 'Succeeded');
CREATE INDEX claim_history_with_losses ON claim_history (ended_at) WHERE lost_ms IS NOT NULL;

-- The name of a pod that was deleted, and has yet to stop.
ALTER TABLE claims ADD deleted_name text;
CREATE INDEX claims_deleted ON claims (deleted_in) WHERE deleted_in IS NOT NULL;

-- What pods print faster than `output` takes it. It writes no WAL, and a crash empties it.
CREATE UNLOGGED TABLE output_overflow (LIKE output INCLUDING ALL);
CREATE VIEW all_output AS SELECT * FROM output UNION ALL SELECT * FROM output_overflow;

-- `template` is set if it is large, and the Job's pods then have an empty `manifest`.
-- No pod of the Job is made before `retry_at`.
ALTER TABLE jobs ADD template text, ADD retry_at timestamptz;
CREATE INDEX jobs_by_retry ON jobs (retry_at) WHERE retry_at IS NOT NULL;

CREATE INDEX objects_with_budgets ON objects (name) WHERE kind = 'Queue' AND strpos(spec, '"budget":{') > 0;
CREATE INDEX queue_books_over_budget ON queue_books (name) WHERE over_budget;

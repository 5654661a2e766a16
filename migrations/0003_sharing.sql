-- The queue tree, evictions, held room, and GPU use by model.

ALTER TABLE queue_books
    ADD parent      text COLLATE "C",
    ADD over_budget boolean NOT NULL DEFAULT false,
    DROP held;
UPDATE queue_books q SET parent = o.queue FROM objects o WHERE o.kind = 'Queue' AND o.name = q.name;
CREATE INDEX queue_books_by_parent ON queue_books (parent) WHERE parent IS NOT NULL;

-- A hold overlaps the claims that it waits for, so it is not a sum that the books could keep.
ALTER TABLE node_books ADD model text NOT NULL DEFAULT '', DROP held;
ALTER TABLE devices DROP held_milli, DROP held_memory_mib;
UPDATE node_books n SET model = coalesce(o.spec::jsonb #>> '{labels,nvidia.com/gpu.product}', '')
FROM objects o WHERE o.kind = 'Node' AND o.name = n.name;

ALTER TABLE pods
    ADD preemptions integer NOT NULL DEFAULT 0,
    ADD requeued_at timestamptz;

-- An evicted pod keeps its claim, in the state 'releasing', until `leaves_at`.
ALTER TABLE claims
    ADD model      text NOT NULL DEFAULT '',
    ADD terms      text NOT NULL DEFAULT '{}',
    ADD leaves_at  timestamptz,
    -- When, why and for whom.
    ADD eviction   jsonb;
CREATE INDEX claims_by_leaving ON claims (leaves_at) WHERE leaves_at IS NOT NULL;

ALTER TABLE claim_history
    ADD model    text NOT NULL DEFAULT '',
    ADD eviction jsonb;
CREATE INDEX claim_history_by_pod ON claim_history (pod);
CREATE INDEX claim_history_without_gpus ON claim_history (ended_at) WHERE gpu_micros = 0;

-- Room kept for a waiting group. `id` is the first of `pods`.
CREATE TABLE holds (
    id            uuid PRIMARY KEY,
    pods          uuid[] NOT NULL,
    is_preemption boolean NOT NULL,
    note          text NOT NULL,
    made_at       timestamptz NOT NULL,
    content       text NOT NULL
) WITH (fillfactor = 50);

-- Rises with every commit that evicts or changes a hold, and voids the plans made before it.
CREATE TABLE edition (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    number    bigint NOT NULL
) WITH (fillfactor = 10);
INSERT INTO edition (number) VALUES (0);

-- When each gang last lost a running member.
CREATE TABLE gang_losses (
    namespace text COLLATE "C" NOT NULL,
    name      text COLLATE "C" NOT NULL,
    at        timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (namespace, name)
);

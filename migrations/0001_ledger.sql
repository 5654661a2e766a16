-- The ledger. Never edit a released migration: add another.
--
-- Counters are guarded by the writes that change them, under row locks taken in the order
-- leadership, pods, jobs, queue_books, node_books. There are no CHECKs on capacity, because facts
-- are recorded even over it, and no foreign keys, which would cost a third of the placement rate.
-- JSON that only Berth reads is `text`; counters that an operator may query are `jsonb`.

-- Who may send batches. The epoch is UNIQUE so that a takeover, but not a renewal, waits for the
-- commits that hold the row FOR KEY SHARE.
CREATE TABLE leadership (
    singleton  boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    epoch      bigint NOT NULL UNIQUE,
    holder     text NOT NULL,
    expires_at timestamptz NOT NULL
);
INSERT INTO leadership (epoch, holder, expires_at) VALUES (0, '', '-infinity');

CREATE TABLE tokens (
    name       text COLLATE "C" PRIMARY KEY,
    sha256     bytea NOT NULL UNIQUE,
    role       text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);

-- Every kind but Pod, as submitted (manifest) and as Berth understands it (spec).
CREATE TABLE objects (
    kind       text COLLATE "C" NOT NULL,
    namespace  text COLLATE "C" NOT NULL,
    name       text COLLATE "C" NOT NULL,
    uid        uuid NOT NULL UNIQUE,
    created_at timestamptz NOT NULL DEFAULT now(),
    manifest   text NOT NULL,
    spec       text NOT NULL,
    -- A binding's queue, or a queue's parent.
    queue      text COLLATE "C",
    -- A binding's, or that of a Job's pods.
    priority   integer,
    -- The Job that a binding was made for.
    owner      uuid,
    PRIMARY KEY (kind, namespace, name)
);
CREATE INDEX objects_by_queue ON objects (queue) WHERE queue IS NOT NULL;
CREATE INDEX objects_by_owner ON objects (owner) WHERE owner IS NOT NULL;
INSERT INTO objects (kind, namespace, name, uid, manifest, spec) VALUES (
    'Queue', '', 'default', gen_random_uuid(),
    '{"apiVersion":"berth.dev/v1alpha1","kind":"Queue","metadata":{"name":"default"},"spec":{}}', '{}'
);

CREATE TABLE jobs (
    uid      uuid PRIMARY KEY,
    progress jsonb NOT NULL
);

-- In the books, CPU is in millicores and a queue's GPUs are in millionths of a card. `held` is
-- room kept for a waiting group. A book may exist before its object, if a fact names it.
CREATE TABLE queue_books (
    name   text COLLATE "C" PRIMARY KEY,
    limits jsonb NOT NULL DEFAULT '{}',
    used   jsonb NOT NULL DEFAULT '{}',
    held   jsonb NOT NULL DEFAULT '{}'
) WITH (fillfactor = 50);
INSERT INTO queue_books (name) VALUES ('default');

CREATE TABLE node_books (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name       text COLLATE "C" NOT NULL UNIQUE,
    generation bigint NOT NULL DEFAULT 0,
    capacity   jsonb NOT NULL DEFAULT '{}',
    used       jsonb NOT NULL DEFAULT '{}',
    held       jsonb NOT NULL DEFAULT '{}'
) WITH (fillfactor = 45);

-- Written only under the lock on the node's book.
CREATE TABLE devices (
    node            bigint NOT NULL,
    slot            integer NOT NULL,
    resource        text NOT NULL DEFAULT 'nvidia.com/gpu',
    id              text NOT NULL,
    memory_mib      bigint NOT NULL,
    present         boolean NOT NULL,
    used_milli      bigint NOT NULL,
    used_memory_mib bigint NOT NULL,
    used_whole      bigint NOT NULL,
    held_milli      bigint NOT NULL DEFAULT 0,
    held_memory_mib bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (node, slot)
) WITH (fillfactor = 45);

-- Placing a pod does not rewrite this row: a pod with no outcome and no claim is waiting.
CREATE TABLE pods (
    uid            uuid PRIMARY KEY,
    namespace      text COLLATE "C" NOT NULL,
    name           text COLLATE "C" NOT NULL,
    arrival        bigint GENERATED ALWAYS AS IDENTITY,
    created_at     timestamptz NOT NULL DEFAULT now(),
    manifest       text NOT NULL,
    labels         text NOT NULL,
    -- The effective manifest is the submitted one with this JSON patch applied.
    patch          text,
    -- Rules, separated by commas.
    applied_rules  text NOT NULL,
    matching_rules text NOT NULL,
    -- A merge patch on its annotations.
    annotations    text,
    lane           uuid NOT NULL,
    queue          text COLLATE "C" NOT NULL,
    binding        text COLLATE "C",
    shape          text NOT NULL,
    priority       integer NOT NULL,
    duration_ms    bigint,
    job            uuid,
    job_index      integer,
    -- Of its current or next claim.
    attempt        integer NOT NULL DEFAULT 0,
    -- Set when it finishes, with what is kept of its claim.
    outcome        text,
    finished_at    timestamptz,
    last_node      text,
    last_queue     text COLLATE "C",
    last_grants    text,
    UNIQUE (namespace, name)
);
CREATE INDEX pods_by_binding ON pods (namespace, binding) WHERE binding IS NOT NULL;
CREATE INDEX pods_by_job ON pods (job) WHERE job IS NOT NULL;
CREATE INDEX pods_by_finish ON pods (finished_at) WHERE finished_at IS NOT NULL;

-- The allocations. Every counter in the books is a sum over these.
CREATE TABLE claims (
    pod        uuid NOT NULL,
    attempt    integer NOT NULL,
    state      text NOT NULL DEFAULT 'placed',
    node       bigint NOT NULL,
    queue      text COLLATE "C" NOT NULL,
    resources  jsonb NOT NULL,
    cards      jsonb NOT NULL,
    gpu_micros bigint NOT NULL,
    -- The `berth.dev/devices` annotation.
    grants     text NOT NULL,
    placed_at  timestamptz NOT NULL DEFAULT now(),
    -- When a pod with a duration succeeds.
    ends_at    timestamptz,
    PRIMARY KEY (pod, attempt)
);
CREATE INDEX claims_by_end ON claims (ends_at) WHERE ends_at IS NOT NULL;

CREATE TABLE claim_history (
    pod        uuid NOT NULL,
    attempt    integer NOT NULL,
    namespace  text NOT NULL,
    queue      text NOT NULL,
    node       text NOT NULL,
    resources  jsonb NOT NULL,
    gpu_micros bigint NOT NULL,
    placed_at  timestamptz NOT NULL,
    ended_at   timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX claim_history_by_end ON claim_history (ended_at);

-- Why the pods of a lane wait: one row, however many they are.
CREATE TABLE waits (
    lane    uuid PRIMARY KEY,
    cause   text NOT NULL,
    message text NOT NULL
) WITH (fillfactor = 50);

-- Counts for `berth status`, in shards so that writers do not queue behind one row.
CREATE TABLE tallies (
    shard    integer PRIMARY KEY,
    pending  bigint NOT NULL DEFAULT 0,
    finished bigint NOT NULL DEFAULT 0,
    nodes    bigint NOT NULL DEFAULT 0,
    gpus     bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 10);
INSERT INTO tallies (shard) SELECT generate_series(0, 15);

-- What each transaction touched. A reader takes the rows that its last snapshot could not see,
-- and reads those objects afresh; one that is missing has been deleted.
CREATE TABLE journal (
    xid     xid8 PRIMARY KEY DEFAULT pg_current_xact_id(),
    at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    touched text NOT NULL,
    pods    uuid[] NOT NULL
);
ALTER TABLE journal ALTER touched SET STORAGE EXTERNAL, ALTER pods SET STORAGE EXTERNAL;

-- The parts of a call that is not yet published. Nothing here has been acknowledged.
CREATE UNLOGGED TABLE staged (
    stage    uuid NOT NULL,
    part     integer NOT NULL,
    at       timestamptz NOT NULL DEFAULT now(),
    content  text NOT NULL,
    body     bytea NOT NULL,
    -- What pod-assignment or device-registry made of it.
    prepared bytea,
    PRIMARY KEY (stage, part)
);
ALTER TABLE staged ALTER body SET STORAGE EXTERNAL, ALTER prepared SET STORAGE EXTERNAL;

-- The answers to recent calls, so that a repeat is answered and not run.
CREATE TABLE calls (
    id     uuid PRIMARY KEY,
    at     timestamptz NOT NULL DEFAULT now(),
    answer text
);

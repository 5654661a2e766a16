-- Arrays of separate jobs, steps, jobs' credentials, and dependencies on a start.

-- The annotation `berth.dev/details`, kept apart so that a long list reads no manifests.
ALTER TABLE pods ADD details text GENERATED ALWAYS AS (
    CASE WHEN strpos(manifest, '"berth.dev/details"') > 0
         THEN lenient_jsonb(manifest) #>> '{metadata,annotations,berth.dev/details}' END
) STORED;
CREATE INDEX pods_by_number ON pods (arrival);

-- An array has the number of its last task. It waits for each of its tasks, so its rows in
-- `dependencies` are the tasks that have yet to end, in order.
CREATE TABLE arrays (
    uid          uuid PRIMARY KEY,
    namespace    text COLLATE "C" NOT NULL,
    name         text COLLATE "C" NOT NULL,
    number       bigint NOT NULL UNIQUE,
    submitted_by text NOT NULL,
    throttle     integer,
    has_failure  boolean NOT NULL DEFAULT false,
    has_ended    boolean NOT NULL DEFAULT false,
    UNIQUE (namespace, name)
);

CREATE TABLE array_pods (
    pod        uuid PRIMARY KEY,
    array_uid  uuid NOT NULL,
    task_index integer NOT NULL
);
CREATE INDEX array_pods_by_array ON array_pods (array_uid, task_index);

ALTER TABLE dependencies ADD awaits_start boolean NOT NULL DEFAULT false;
CREATE INDEX dependencies_on_starts ON dependencies (target) WHERE awaits_start AND NOT has_ended;

-- Placing a pod writes nothing for those who wait for its start.
CREATE VIEW started_targets AS
SELECT target FROM dependencies WHERE awaits_start AND NOT has_ended AND (
    EXISTS (SELECT FROM claims WHERE pod = target)
    OR EXISTS (SELECT FROM pods JOIN claims ON pod = uid WHERE job = target)
);

-- The commands that a run has started within its allocation, as it reports them. `step` is JSON.
CREATE TABLE job_steps (
    pod     uuid NOT NULL,
    attempt integer NOT NULL,
    number  integer NOT NULL,
    step    text NOT NULL,
    PRIMARY KEY (pod, attempt, number)
);

-- A credential is valid only while its attempt has a row in `claims`.
CREATE TABLE job_credentials (
    pod     uuid PRIMARY KEY,
    attempt integer NOT NULL,
    sha256  bytea NOT NULL UNIQUE
);

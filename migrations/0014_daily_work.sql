-- Job numbers, dependencies, holds, retries, attachments, and GPU time by person and label.

-- `gates` and `retry_policy` are JSON, and NULL for most pods. `retry_at` is the end of a back-off.
-- `started_at` is set when a pod finishes, to the start of its last run.
ALTER TABLE pods
    ADD gates        text,
    ADD retry_policy text,
    ADD retries      integer NOT NULL DEFAULT 0,
    ADD retry_at     timestamptz,
    ADD started_at   timestamptz;
CREATE INDEX pods_by_retry ON pods (retry_at) WHERE retry_at IS NOT NULL;
UPDATE pods p SET started_at = h.placed_at FROM claim_history h
WHERE h.pod = p.uid AND h.attempt = p.attempt AND p.outcome IS NOT NULL;

-- A pod's number is its `arrival`. Jobs draw from the same sequence, so no two jobs share a number.
ALTER TABLE jobs ADD number bigint NOT NULL DEFAULT nextval('pods_arrival_seq'), ADD finished_at timestamptz;

-- The name of the gang that a pod of no Job is a member of. A binding that needs only one member
-- makes no gang, and one that has been deleted is taken to have made one.
CREATE FUNCTION gang_of(job uuid, pod_namespace text, binding text) RETURNS text LANGUAGE sql STABLE PARALLEL SAFE
RETURN CASE WHEN job IS NULL AND binding IS NOT NULL AND NOT EXISTS (
    SELECT FROM objects o WHERE kind = 'QueueBinding' AND o.namespace = pod_namespace COLLATE "C"
      AND o.name = binding COLLATE "C" AND (spec::jsonb->>'min_member')::int <= 1
) THEN binding END;

-- `dependent`, a pod or a Job, waits for the job `name`, of which `target` is the pod, the Job or one
-- member. The transaction that ends the target sets `has_ended`; with no `outcome`, it was deleted.
CREATE TABLE dependencies (
    dependent uuid NOT NULL,
    is_job    boolean NOT NULL,
    name      text NOT NULL,
    target    uuid NOT NULL,
    has_ended boolean NOT NULL,
    outcome   text,
    PRIMARY KEY (dependent, name, target)
);
CREATE INDEX dependencies_by_target ON dependencies (target) WHERE NOT has_ended;
CREATE INDEX dependencies_ended ON dependencies (dependent, name) WHERE has_ended;

-- The jobs that have wholly ended, and whose dependents have yet to be told.
CREATE VIEW due_dependencies AS
SELECT dependent, name FROM (SELECT DISTINCT dependent, name FROM dependencies WHERE has_ended) AS d
WHERE NOT EXISTS (SELECT FROM dependencies WHERE dependent = d.dependent AND name = d.name AND NOT has_ended);

-- The digests of the keys that gateways encrypt with. The keys themselves are never stored here.
CREATE TABLE secret_keys (
    id         bytea PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now()
);

-- A submitter's variables, folder or input, or the result of the pod whose UID is `id`. Encrypted.
CREATE TABLE attachments (
    id        uuid PRIMARY KEY,
    owner     text NOT NULL,
    is_result boolean NOT NULL,
    stored_at timestamptz NOT NULL DEFAULT now(),
    sealed    bytea NOT NULL
);
ALTER TABLE attachments ALTER sealed SET STORAGE EXTERNAL;
CREATE INDEX attachments_by_owner ON attachments (owner);

-- `workload` is a pod or a Job. An attachment is kept while any of its workloads may still start a pod.
CREATE TABLE attachment_uses (
    attachment uuid NOT NULL,
    workload   uuid NOT NULL,
    PRIMARY KEY (attachment, workload)
);

-- GPU time outlasts its pod's row. In `claims`, these are set only once the pod has been deleted.
ALTER TABLE claims ADD submitted_by text, ADD labels text;
ALTER TABLE claim_history ADD submitted_by text, ADD labels text;
ALTER TABLE size_corrections ADD submitted_by text, ADD labels text;
UPDATE claim_history h SET submitted_by = p.submitted_by, labels = p.labels
FROM pods p WHERE p.uid = h.pod AND h.gpu_micros <> 0;

-- Tokens with roles, the record of who changed what, and the trace that a pod belongs to.

ALTER TABLE tokens
    ADD namespaces text[] NOT NULL DEFAULT '{}',
    ADD queues     text[] NOT NULL DEFAULT '{}',
    ADD node       text,
    ADD expires_at timestamptz,
    ADD revoked_at timestamptz;

-- `trace` is a W3C traceparent, and is set only on the pods that are followed.
ALTER TABLE pods ADD submitted_by text, ADD trace text;
-- For the pods that a Job starts later.
ALTER TABLE jobs ADD submitted_by text, ADD trace text;

-- A row holds up to 1,000 changes of one call, so that a large call writes few rows.
CREATE TABLE changes (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at         timestamptz NOT NULL DEFAULT now(),
    actor      text NOT NULL,
    trace_id   text,
    actions    text[] NOT NULL,
    kinds      text[] NOT NULL,
    namespaces text[] NOT NULL,
    names      text[] NOT NULL
);
CREATE INDEX changes_by_time ON changes (at);

-- Idle cards, moves, past usage and notices.

ALTER TABLE pods ADD moves integer NOT NULL DEFAULT 0;

-- How busy the run's cards have been, in percent. NULL if they were not measured.
ALTER TABLE claims ADD gpu_busy smallint;
ALTER TABLE claim_history
    ADD gpu_busy smallint,
        -- By the duration that the pod stated.
    ADD ends_at timestamptz,
    -- Only for an evicted run, since Kubernetes deletes its pod.
    ADD pod_name text;

-- The runs that are marked as idle, or whose pretend cards will be.
CREATE INDEX claims_idle ON claims (node) WHERE strpos(terms, '"idle') > 0;

CREATE INDEX queues_with_half_lives ON objects (name) WHERE kind = 'Queue' AND strpos(spec, '"usage_half_life":') > 0;

-- Only the queues whose past counts have a row.
CREATE TABLE past_usage (
    queue      text COLLATE "C" PRIMARY KEY,
    -- Of the cluster, as a decaying mean.
    share      double precision NOT NULL,
    counted_to timestamptz NOT NULL
) WITH (fillfactor = 50);

-- The time up to which the webhook has been told. It has no row while there is no webhook.
CREATE TABLE notices_sent (
    is_only_row boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
    until       timestamptz NOT NULL
);

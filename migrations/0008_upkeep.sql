-- GPU time across resizes, and keeping the hot tables small.

-- A claim is charged its last size for its whole run. Each resize adds the difference for the time before.
CREATE TABLE size_corrections (
    queue      text COLLATE "C" NOT NULL,
    namespace  text COLLATE "C" NOT NULL,
    model      text NOT NULL,
    gpu_micros bigint NOT NULL,
    placed_at  timestamptz NOT NULL,
    resized_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX size_corrections_by_time ON size_corrections (resized_at);

-- Finished pods are kept for days, and soon outnumber the rest. It is on `finished_at`, which only the
-- scans name, because with stale statistics a look-up by UID and `outcome` would scan it too.
CREATE INDEX pods_unfinished ON pods (lane) WHERE finished_at IS NULL;

-- Native pods' UIDs rise with time, and those of Kubernetes do not.
CREATE INDEX pods_mirrored ON pods (arrival) WHERE mirror_digest IS NOT NULL;

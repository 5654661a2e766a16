-- What is mirrored from Kubernetes, and which kube-bridge acts.

-- Set on just the pods of Kubernetes, whose claims all have `has_agent`: only its word ends them.
ALTER TABLE pods ADD mirror_digest uuid;
ALTER TABLE objects ADD is_mirrored boolean NOT NULL DEFAULT false;

-- As `leadership`. `notes` say what is off.
CREATE TABLE bridge (
    singleton  boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    epoch      bigint NOT NULL UNIQUE,
    holder     text NOT NULL,
    expires_at timestamptz NOT NULL,
    notes      text[] NOT NULL DEFAULT '{}'
) WITH (fillfactor = 10);
INSERT INTO bridge (epoch, holder, expires_at) VALUES (0, '', '-infinity');

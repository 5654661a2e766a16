-- Whom work runs as, people who sign in, revocations that outlast a restore, and pods that must fail.

-- `account` is the Unix login that its processes run as. Without one they run as `uid`, which stays
-- with the name. `subject` is set for a person who signs in, and is what their provider knows them by.
ALTER TABLE tokens
    ADD account      text,
    ADD uid          integer UNIQUE,
    ADD subject      text,
    ADD is_suspended boolean NOT NULL DEFAULT false;

-- Above the ranges of SSSD and of systemd's containers. It is random, so that neither a restore nor
-- a second install on the same disks hands out a uid that has been used.
CREATE FUNCTION free_uid() RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    candidate integer;
BEGIN
    LOOP
        candidate := 2010000000 + floor(random() * 130000000);
        EXIT WHEN NOT EXISTS (SELECT FROM tokens WHERE uid = candidate);
    END LOOP;
    RETURN candidate;
END $$;
UPDATE tokens SET uid = free_uid() WHERE role <> 'node';

-- A row of `tokens` forgets a secret when its name is used again. This does not.
CREATE TABLE revocations (
    sha256 bytea PRIMARY KEY,
    at     timestamptz NOT NULL DEFAULT now()
);
INSERT INTO revocations SELECT sha256, revoked_at FROM tokens WHERE revoked_at IS NOT NULL;

-- Where `revocations` was last known to be complete. A dump restores this row into another table,
-- and perhaps another server. `ledger` stays the same through that.
CREATE TABLE revocations_checked (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    ledger    uuid NOT NULL DEFAULT gen_random_uuid(),
    server    bigint NOT NULL,
    table_oid oid NOT NULL
);
INSERT INTO revocations_checked (server, table_oid)
SELECT system_identifier, 'revocations_checked'::regclass FROM pg_control_system();

-- A reason and a message, as JSON. The pod is being stopped, and then fails with them.
ALTER TABLE pods ADD failure text;

-- Node agents: their leases, their devices, and what becomes of the pods that they run.
--
-- An agent's row is locked before its node's object, and before any pod.

CREATE TABLE agents (
    node     text COLLATE "C" PRIMARY KEY,
    machine  text NOT NULL,
    -- The one process that may speak for the node; NULL once it has said goodbye.
    process  uuid,
    -- ready, silent or lost.
    state    text NOT NULL,
    heard_at timestamptz NOT NULL,
    facts    text NOT NULL,
    usage    text
) WITH (fillfactor = 40);

-- Silence counts only from `since`: the start of the present stretch in which agents could be heard.
CREATE TABLE listening (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    since     timestamptz NOT NULL,
    at        timestamptz NOT NULL
) WITH (fillfactor = 10);
INSERT INTO listening (since, at) VALUES (now(), now());

-- How the cards are linked. Set on just the nodes that have an agent.
ALTER TABLE node_books ADD wiring text;

-- Every device that an agent reports, cards included.
CREATE TABLE agent_devices (
    node       text COLLATE "C" NOT NULL,
    resource   text COLLATE "C" NOT NULL,
    id         text COLLATE "C" NOT NULL,
    facts      text NOT NULL,
    PRIMARY KEY (node, resource, id)
);

-- Who has which device of a plugin. The key is what keeps one from being given to two.
CREATE TABLE device_bookings (
    node     bigint NOT NULL,
    resource text COLLATE "C" NOT NULL,
    id       text COLLATE "C" NOT NULL,
    pod      uuid NOT NULL,
    PRIMARY KEY (node, resource, id)
);
CREATE INDEX device_bookings_by_pod ON device_bookings (pod);

-- With an agent, only its word ends a claim. The claim of a deleted pod stays until then, in the
-- state 'deleted', and keeps the namespace for the history in `deleted_in`.
ALTER TABLE claims
    ADD has_agent  boolean NOT NULL DEFAULT false,
    ADD deleted_in text,
    ADD interrupts integer NOT NULL DEFAULT 0,
    -- The plugins' devices and answers.
    ADD checkpoint text,
    ADD status     text;
CREATE INDEX claims_by_agent ON claims (node) WHERE has_agent;
DROP INDEX claims_by_end, claims_by_leaving;
CREATE INDEX claims_by_end ON claims (ends_at) WHERE ends_at IS NOT NULL AND NOT has_agent;
CREATE INDEX claims_by_leaving ON claims (leaves_at) WHERE leaves_at IS NOT NULL AND NOT has_agent;

-- A recovered pod is known only by its node's word, so it never starts anywhere again.
ALTER TABLE pods ADD last_status text, ADD is_recovered boolean NOT NULL DEFAULT false;

-- What pods print: whole lines of JSON, at their offsets in all that one run has printed.
CREATE TABLE output (
    pod     uuid NOT NULL,
    attempt integer NOT NULL,
    start   bigint NOT NULL,
    finish  bigint NOT NULL,
    lines   text NOT NULL,
    PRIMARY KEY (pod, attempt, finish)
);
ALTER TABLE output ALTER lines SET STORAGE EXTERNAL;

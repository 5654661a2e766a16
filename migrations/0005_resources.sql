-- Pinned CPUs, resizing, what is set by hand, and resource plugins.

ALTER TABLE node_books ADD pinned text, ADD adjustments text;

-- While its agent has yet to apply a `resize`, a claim has room for both sizes.
ALTER TABLE claims ADD cores text, ADD plugins text, ADD resize text;
CREATE INDEX claims_with_plugins ON claims (node) WHERE plugins IS NOT NULL;

-- One allocator at a time works on a plugin's books.
CREATE UNLOGGED TABLE plugin_turns (
    plugin     text COLLATE "C" PRIMARY KEY,
    holder     uuid NOT NULL,
    expires_at timestamptz NOT NULL
) WITH (fillfactor = 10);

-- The nodes that a plugin has been told of. With the claims, its books can be made again from these.
CREATE TABLE plugin_nodes (
    plugin      text COLLATE "C" NOT NULL,
    name        text COLLATE "C" NOT NULL,
    node        bigint NOT NULL,
    generation  bigint NOT NULL,
    -- From the node's annotation.
    request     text,
    capacity    text NOT NULL,
    -- Usage that was set by hand: workloads by name.
    adjustments text NOT NULL DEFAULT '{}',
    PRIMARY KEY (plugin, name)
);

-- Where a plugin's books may differ from the ledger. An intent is written before the plugin is.
CREATE TABLE plugin_doubts (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    plugin      text COLLATE "C" NOT NULL,
    node        bigint NOT NULL,
    is_intent   boolean NOT NULL DEFAULT false,
    of_capacity boolean NOT NULL DEFAULT false,
    due_at      timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX plugin_doubts_by_node ON plugin_doubts (plugin, node);

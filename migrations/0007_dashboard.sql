-- Browsers that are signed in, and the cluster over time.

-- Each stands for a token, and ends with it. A link is exchanged, once, for a session.
CREATE TABLE sessions (
    sha256     bytea PRIMARY KEY,
    token      bytea NOT NULL,
    is_link    boolean NOT NULL,
    expires_at timestamptz NOT NULL
);

CREATE TABLE samples (
    at           timestamptz PRIMARY KEY DEFAULT now(),
    gpus         float8 NOT NULL,
    allocated    float8 NOT NULL,
    waiting      float8 NOT NULL,
    -- In seconds.
    longest_wait float8 NOT NULL
);

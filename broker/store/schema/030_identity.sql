CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    hash TEXT NOT NULL UNIQUE,
    principal TEXT NOT NULL,
    created_ms BIGINT NOT NULL,
    revoked_ms BIGINT
);

-- Every team that has a task or a ledger row, also after the policy has forgotten it.
CREATE TABLE teams (name TEXT PRIMARY KEY);

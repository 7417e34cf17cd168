CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    hash TEXT NOT NULL UNIQUE,
    principal TEXT NOT NULL,
    created_ms BIGINT NOT NULL,
    expires_ms BIGINT,
    lifetime_ms BIGINT,             -- as it was made, for the key that replaces it
    last_used_ms BIGINT,
    revoked_ms BIGINT
);

-- Every team that has a task or a ledger row, also after the policy has forgotten it.
CREATE TABLE teams (name TEXT PRIMARY KEY);

-- When each allowance will be whole again, in microseconds.
CREATE TABLE rates (account TEXT PRIMARY KEY, whole_us BIGINT NOT NULL);

-- The tasks that count against a concurrency limit. Those that have ended are cleared when it looks full.
CREATE TABLE task_slots (account TEXT NOT NULL, task_id TEXT NOT NULL, PRIMARY KEY (account, task_id));

-- The roles that each person's newest OIDC token brought.
CREATE TABLE people (principal TEXT PRIMARY KEY, roles TEXT NOT NULL, issued_ms BIGINT NOT NULL);

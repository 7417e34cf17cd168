-- The last time that each account of a budget could not cover a call.
CREATE TABLE budget_stops (
    account TEXT PRIMARY KEY,
    budget TEXT NOT NULL,
    window_ms BIGINT NOT NULL,
    member TEXT NOT NULL,
    needed BIGINT NOT NULL,
    free BIGINT NOT NULL            -- what was neither spent nor held then
);

CREATE TABLE top_ups (
    id TEXT PRIMARY KEY,
    account TEXT NOT NULL,
    amount BIGINT NOT NULL,
    principal TEXT NOT NULL,        -- who made it
    reason TEXT NOT NULL,
    at_ms BIGINT NOT NULL,
    idempotency_key TEXT,
    undone_by TEXT
);
CREATE INDEX top_ups_by_account ON top_ups (account);
CREATE UNIQUE INDEX top_ups_by_idempotency_key ON top_ups (principal, idempotency_key) WHERE idempotency_key IS NOT NULL;

-- Each principal's latest request for a top-up of each budget.
CREATE TABLE budget_requests (
    budget TEXT NOT NULL,
    principal TEXT NOT NULL,
    id TEXT NOT NULL UNIQUE,
    account TEXT NOT NULL,
    amount BIGINT NOT NULL,
    reason TEXT NOT NULL,
    at_ms BIGINT NOT NULL,
    status TEXT NOT NULL,           -- open, granted or declined
    PRIMARY KEY (budget, principal)
);

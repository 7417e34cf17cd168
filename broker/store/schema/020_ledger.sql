-- `ledger` and `audit` share one sequence and one hash chain.
CREATE TABLE chain_head (seq BIGINT NOT NULL, hash TEXT NOT NULL);
INSERT INTO chain_head (seq, hash) VALUES (0, '');

CREATE TABLE ledger (
    seq BIGINT PRIMARY KEY,
    hash TEXT NOT NULL,
    at_ms BIGINT NOT NULL,
    type TEXT NOT NULL,
    basis TEXT NOT NULL,
    principal TEXT NOT NULL,
    team TEXT NOT NULL,
    labels TEXT NOT NULL,
    trace_id TEXT NOT NULL,
    task_id TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    kind TEXT NOT NULL,
    executor TEXT NOT NULL,
    model TEXT NOT NULL,
    provider TEXT NOT NULL,
    tool TEXT NOT NULL,
    cost BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    cache_read_tokens BIGINT NOT NULL,
    cache_write_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    reasoning_tokens BIGINT NOT NULL,
    request_id TEXT NOT NULL,
    outcome TEXT NOT NULL,
    stop_reason TEXT NOT NULL,
    detail TEXT NOT NULL,
    cost_centre TEXT NOT NULL,
    payers TEXT NOT NULL
);
CREATE INDEX ledger_by_task ON ledger (task_id, seq);
CREATE INDEX ledger_by_time ON ledger (at_ms, seq);

CREATE TABLE rollups (
    grain TEXT NOT NULL,            -- hour, day or month, in UTC
    labelled INTEGER NOT NULL,      -- 0 sums all rows without their labels, 1 sums those with labels again
    start_ms BIGINT NOT NULL,
    id BIGINT NOT NULL,             -- a hash of the text columns below
    type TEXT NOT NULL,
    basis TEXT NOT NULL,
    principal TEXT NOT NULL,
    team TEXT NOT NULL,
    cost_centre TEXT NOT NULL,
    kind TEXT NOT NULL,
    executor TEXT NOT NULL,
    model TEXT NOT NULL,
    provider TEXT NOT NULL,
    tool TEXT NOT NULL,
    payers TEXT NOT NULL,
    labels TEXT NOT NULL,
    cost BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    cache_read_tokens BIGINT NOT NULL,
    cache_write_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    charges BIGINT NOT NULL,
    PRIMARY KEY (grain, labelled, start_ms, id)
);

CREATE TABLE audit (
    seq BIGINT PRIMARY KEY,
    hash TEXT NOT NULL,
    at_ms BIGINT NOT NULL,
    type TEXT NOT NULL,             -- decision or admin
    principal TEXT NOT NULL,
    team TEXT NOT NULL,
    task_id TEXT NOT NULL,
    action TEXT NOT NULL,
    object TEXT NOT NULL,
    effect TEXT NOT NULL,
    rule TEXT NOT NULL,
    policy TEXT NOT NULL,
    detail TEXT NOT NULL,
    facts TEXT NOT NULL             -- payload: what conditions saw, outside the hash so that it can be erased
);
CREATE INDEX audit_by_task ON audit (task_id, seq) WHERE task_id <> '';
CREATE INDEX audit_by_effect ON audit (effect, seq) WHERE effect <> 'allow';

CREATE TABLE balances (
    account TEXT PRIMARY KEY,
    budget TEXT,                    -- null for a task's own limit
    window_ms BIGINT NOT NULL,
    member TEXT NOT NULL,
    spent BIGINT NOT NULL DEFAULT 0,
    held BIGINT NOT NULL DEFAULT 0,
    topped_up BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX balances_by_budget ON balances (budget, window_ms) WHERE budget IS NOT NULL;
CREATE INDEX balances_by_task_cost ON balances (spent) WHERE budget IS NULL;

-- What each budget covered when its balances were last worked out from the ledger.
CREATE TABLE budget_terms (name TEXT PRIMARY KEY, terms TEXT NOT NULL);

CREATE TABLE holds (
    id TEXT PRIMARY KEY,
    task_id TEXT NOT NULL,
    amount BIGINT NOT NULL,
    expires_ms BIGINT NOT NULL,
    accounts TEXT NOT NULL,
    fallback TEXT NOT NULL          -- JSON: the row to write if the holder is never heard from
);

-- Holds that were charged in full as estimates, kept in case their holder reports after all.
CREATE TABLE abandoned_holds (id TEXT PRIMARY KEY, amount BIGINT NOT NULL, accounts TEXT NOT NULL, fallback TEXT NOT NULL);

CREATE TABLE stored_ids (
    provider TEXT NOT NULL,
    id TEXT NOT NULL,
    principal TEXT NOT NULL,
    tokens BIGINT NOT NULL,         -- the input and output of the call that made it
    at_ms BIGINT NOT NULL,
    PRIMARY KEY (provider, id)
);
CREATE INDEX stored_ids_by_age ON stored_ids (at_ms);

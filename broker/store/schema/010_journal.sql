CREATE TABLE tasks (
    id TEXT PRIMARY KEY,
    created_ms BIGINT NOT NULL,
    principal TEXT NOT NULL,
    on_behalf_of TEXT,
    team TEXT NOT NULL,             -- empty for a caller with no team
    kind TEXT NOT NULL,
    title TEXT NOT NULL,            -- payload: the start of the input
    terms TEXT NOT NULL,            -- JSON: what admission settled
    idempotency_key TEXT,
    request_hash TEXT,
    parent_id TEXT,
    feedback TEXT,                  -- JSON: the latest, without its comment
    status TEXT NOT NULL,
    waiting_for TEXT,
    waiting_seq INTEGER,            -- the event that says what it waits for
    expires_ms BIGINT,
    outcome TEXT,
    stop_reason TEXT,
    ended_ms BIGINT,
    result_seq INTEGER,             -- the event that holds the output
    executor TEXT NOT NULL,
    progress TEXT NOT NULL,         -- JSON: the owner's counters
    epoch INTEGER NOT NULL DEFAULT 0,
    last_seq INTEGER NOT NULL DEFAULT 0,
    cancelling INTEGER NOT NULL DEFAULT 0,
    woken INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX tasks_by_principal ON tasks (principal, id);
CREATE INDEX tasks_by_person ON tasks (on_behalf_of, id) WHERE on_behalf_of IS NOT NULL;
CREATE INDEX tasks_by_team ON tasks (team, id);
CREATE INDEX tasks_by_status ON tasks (status, id);
CREATE INDEX tasks_by_expiry ON tasks (expires_ms) WHERE expires_ms IS NOT NULL;
CREATE INDEX tasks_by_wait ON tasks (waiting_for, id) WHERE waiting_for IS NOT NULL;
CREATE INDEX tasks_by_parent ON tasks (parent_id, id) WHERE parent_id IS NOT NULL;
CREATE UNIQUE INDEX tasks_by_idempotency_key ON tasks (principal, idempotency_key) WHERE idempotency_key IS NOT NULL;

CREATE TABLE events (
    task_id TEXT NOT NULL,
    seq INTEGER NOT NULL,
    at_ms BIGINT NOT NULL,
    type TEXT NOT NULL,
    data TEXT NOT NULL,             -- payload
    PRIMARY KEY (task_id, seq)
);

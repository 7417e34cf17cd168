CREATE TABLE approvals (
    id TEXT PRIMARY KEY,
    task_id TEXT NOT NULL,
    event_seq INTEGER NOT NULL,     -- the event that shows the exact call
    call_hash TEXT NOT NULL,
    team TEXT NOT NULL,
    principal TEXT NOT NULL,
    on_behalf_of TEXT NOT NULL,
    status TEXT NOT NULL,           -- pending, then approved, denied, expired or withdrawn
    used INTEGER NOT NULL DEFAULT 0,
    created_ms BIGINT NOT NULL,
    expires_ms BIGINT NOT NULL,
    decided_by TEXT,
    reason TEXT
);
CREATE INDEX approvals_by_task ON approvals (task_id, call_hash);
CREATE INDEX approvals_pending ON approvals (id, expires_ms, team, principal, on_behalf_of) WHERE status = 'pending';

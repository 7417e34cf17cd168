CREATE TABLE approvals (
    id TEXT PRIMARY KEY,
    task_id TEXT NOT NULL,
    event_seq INTEGER NOT NULL,     -- the event that shows the exact call
    call_hash TEXT NOT NULL,
    status TEXT NOT NULL,           -- pending, approved or denied, then used
    expires_ms BIGINT NOT NULL,
    decided_by TEXT,
    reason TEXT
);
CREATE INDEX approvals_by_task ON approvals (task_id, call_hash);
CREATE INDEX approvals_by_status ON approvals (status, id);

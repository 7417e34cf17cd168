-- Messages that have not been delivered yet.
CREATE TABLE outbox (
    id TEXT PRIMARY KEY,
    target TEXT NOT NULL,           -- a configured target, or task:PRINCIPAL for a task's own webhook
    topic TEXT NOT NULL,
    data TEXT NOT NULL,
    created_ms BIGINT NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    due_ms BIGINT,                  -- null once it has been given up
    last_error TEXT
);
CREATE INDEX outbox_by_due ON outbox (due_ms, target);

CREATE TABLE webhook_secrets (principal TEXT PRIMARY KEY, secret TEXT NOT NULL);

-- The highest threshold that each target has been told of, for a budget's window at one limit.
CREATE TABLE budget_alerts (
    account TEXT NOT NULL,
    target TEXT NOT NULL,
    allowed BIGINT NOT NULL,
    percent INTEGER NOT NULL,
    PRIMARY KEY (account, target)
);

-- The nodes of a cluster. Each rewrites its own row as a heartbeat.
CREATE TABLE nodes (id TEXT PRIMARY KEY, seen_ms BIGINT NOT NULL, has_stopped INTEGER NOT NULL, profile TEXT NOT NULL);

-- In a cluster, the node that is working on a running task.
ALTER TABLE tasks ADD COLUMN node TEXT;

-- Null until the budget has been counted anew, since an earlier release could leave a balance short.
ALTER TABLE budget_terms ADD COLUMN limit_usd TEXT;
-- In a cluster, the nodes that have the budget keep moving this on.
ALTER TABLE budget_terms ADD COLUMN kept_until_ms BIGINT NOT NULL DEFAULT 0;

CREATE TABLE memories (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,            -- `team:NAME`, or a principal
    principal TEXT NOT NULL,
    task_id TEXT NOT NULL,
    created_ms BIGINT NOT NULL,
    data TEXT NOT NULL,             -- JSON: data classes
    text TEXT NOT NULL,             -- payload
    reason TEXT NOT NULL            -- payload
);
CREATE INDEX memories_by_owner ON memories (owner, id);

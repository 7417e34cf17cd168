-- A task's uploaded archive, in base64.
CREATE TABLE archive_parts (
    task_id TEXT NOT NULL,
    number INTEGER NOT NULL,
    content TEXT NOT NULL,          -- payload
    PRIMARY KEY (task_id, number)
);

-- Archives that no task needs, and when to remove them.
CREATE TABLE loose_archives (task_id TEXT PRIMARY KEY, due_ms BIGINT NOT NULL);

DROP TABLE shelved_words;
DROP TABLE shelves;

CREATE TABLE task_labels (key TEXT NOT NULL, value TEXT NOT NULL, task_id TEXT NOT NULL, PRIMARY KEY (task_id, key));
CREATE INDEX task_labels_by_value ON task_labels (key, value, task_id);

-- What the full-text index is built from.
CREATE TABLE task_words (
    number INTEGER PRIMARY KEY,     -- rises with the task's time of submission, since FTS5 can only sort by a number
    task_id TEXT NOT NULL UNIQUE,
    words TEXT NOT NULL             -- payload
);

-- 1 once a task's request is in task_words, and 2 once its ending is too.
ALTER TABLE tasks ADD COLUMN indexed INTEGER NOT NULL DEFAULT 0;
CREATE INDEX tasks_to_index ON tasks (indexed, id) WHERE indexed = 0 OR (indexed = 1 AND ended_ms IS NOT NULL);

-- Erasures whose words may still be in FTS5's pages, and when to rewrite those.
CREATE TABLE index_purges (id TEXT PRIMARY KEY, due_ms BIGINT NOT NULL);

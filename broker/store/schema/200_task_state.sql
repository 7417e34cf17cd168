ALTER TABLE tasks RENAME COLUMN terms TO spec;
ALTER TABLE tasks RENAME COLUMN progress TO state;

-- The event of the latest message in the task's inbox.
ALTER TABLE tasks ADD COLUMN message_seq INTEGER NOT NULL DEFAULT 0;
-- Queued tasks take turns by this: `team:NAME`, or the principal of a task that has no team.
ALTER TABLE tasks ADD COLUMN lane TEXT NOT NULL DEFAULT '';

-- Format 1 has no phase. It follows from three counters, in JSON that has no spaces.
UPDATE tasks SET
    lane = CASE WHEN team = '' THEN principal ELSE 'team:' || team END,
    message_seq = COALESCE((SELECT MAX(seq) FROM events WHERE task_id = tasks.id AND type = 'task.message'), 0),
    state = '{"phase":"' || CASE
        WHEN state LIKE '%"needs_approval":true%' THEN 'approval'
        WHEN state LIKE '%"attempt_seq":0,%' THEN 'ready'
        WHEN state LIKE '%"answer_seq":0,%' THEN 'working'
        ELSE 'checking'
    END || '",' || SUBSTR(state, 2)
WHERE ended_ms IS NULL;

CREATE INDEX tasks_queued ON tasks (executor, lane, id) WHERE status = 'queued';

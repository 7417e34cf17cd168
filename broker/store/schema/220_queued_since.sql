-- When the task last went back into the queue. Null until then, when it is the time of its submission.
ALTER TABLE tasks ADD COLUMN requeued_ms BIGINT;

-- The executors whose latest attempt has failed, on any node.
CREATE TABLE executor_failures (
    executor TEXT PRIMARY KEY,
    failures BIGINT NOT NULL,       -- in a row
    at_ms BIGINT NOT NULL,
    task_id TEXT NOT NULL,
    error TEXT NOT NULL             -- payload: it is erased with the task
);

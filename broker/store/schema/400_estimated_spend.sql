-- The part of a task's `spent` that is estimated. Like `spent`, it takes in the task's children.
ALTER TABLE balances ADD COLUMN estimated BIGINT NOT NULL DEFAULT 0;

CREATE TABLE estimated_so_far AS
WITH RECURSIVE charged (task_id, cost) AS (
    SELECT task_id, cost FROM ledger WHERE basis = 'estimated' AND task_id <> ''
    UNION ALL
    SELECT tasks.parent_id, charged.cost FROM charged JOIN tasks ON tasks.id = charged.task_id
    WHERE tasks.parent_id IS NOT NULL
)
SELECT task_id, CAST(SUM(cost) AS BIGINT) AS cost FROM charged GROUP BY task_id;

UPDATE balances SET estimated = so_far.cost FROM estimated_so_far AS so_far WHERE so_far.task_id = balances.account;
DROP TABLE estimated_so_far;

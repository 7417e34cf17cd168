-- The latest task that an issue has started in order to open a pull request. The row comes first, so it has its key.
CREATE TABLE issue_tasks (
    forge TEXT NOT NULL,
    repo TEXT NOT NULL,
    number BIGINT NOT NULL,
    principal TEXT NOT NULL,
    idempotency_key TEXT NOT NULL,
    PRIMARY KEY (forge, repo, number)
);

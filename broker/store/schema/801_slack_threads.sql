-- Each person's latest task in a thread.
CREATE TABLE slack_threads (
    channel TEXT NOT NULL,
    thread TEXT NOT NULL,
    principal TEXT NOT NULL,
    task_id TEXT NOT NULL,
    PRIMARY KEY (channel, thread, principal)
);

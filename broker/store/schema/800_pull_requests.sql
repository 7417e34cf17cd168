CREATE TABLE pull_requests (
    id TEXT PRIMARY KEY,            -- the first task of its thread
    forge TEXT NOT NULL,
    repo TEXT NOT NULL,
    number BIGINT NOT NULL,
    url TEXT NOT NULL,
    state TEXT NOT NULL,            -- open, merged or closed
    task_id TEXT NOT NULL,          -- the task that opened it, which its outcome is put down to
    head TEXT NOT NULL,             -- the last commit that the broker pushed
    ask_ms BIGINT                   -- when to ask the forge about it, while it is open
);
CREATE INDEX pull_requests_by_number ON pull_requests (forge, repo, number);
CREATE INDEX pull_requests_by_head ON pull_requests (head);
CREATE INDEX pull_requests_to_ask ON pull_requests (ask_ms) WHERE ask_ms IS NOT NULL;

ALTER TABLE tasks ADD COLUMN pull_request_id TEXT;
CREATE INDEX tasks_by_pull_request ON tasks (pull_request_id, id) WHERE pull_request_id IS NOT NULL;

ALTER TABLE outcomes ADD COLUMN delivery_cost BIGINT NOT NULL DEFAULT 0;
ALTER TABLE outcomes ADD COLUMN opened BIGINT NOT NULL DEFAULT 0;
ALTER TABLE outcomes ADD COLUMN merged BIGINT NOT NULL DEFAULT 0;
ALTER TABLE outcomes ADD COLUMN closed BIGINT NOT NULL DEFAULT 0;

-- People's accounts at forges and in Slack. One that has no account_id yet waits for its code.
CREATE TABLE linked_accounts (
    service TEXT NOT NULL,
    principal TEXT NOT NULL,
    team TEXT,
    name TEXT NOT NULL,
    account_id TEXT,
    code_hash TEXT,
    at_ms BIGINT NOT NULL,
    PRIMARY KEY (service, principal)
);
CREATE INDEX linked_accounts_by_id ON linked_accounts (service, account_id);

-- The events that have been taken in, so that each counts once.
CREATE TABLE hook_events (hook TEXT NOT NULL, key TEXT NOT NULL, at_ms BIGINT NOT NULL, PRIMARY KEY (hook, key));
CREATE INDEX hook_events_by_age ON hook_events (at_ms);

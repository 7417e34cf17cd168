-- Each version of the policy, the budgets and the rest of the config that has been in force.
CREATE TABLE config_versions (
    subject TEXT NOT NULL,          -- policy, budgets or config
    number BIGINT NOT NULL,
    at_ms BIGINT NOT NULL,
    author TEXT,                    -- null for an edit on disk
    note TEXT NOT NULL,
    digest TEXT NOT NULL,
    files TEXT NOT NULL,            -- JSON: text by name. For `config`, which has secrets, a hash of each section
    PRIMARY KEY (subject, number)
);

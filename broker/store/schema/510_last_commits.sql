-- The last batch of each server process on PostgreSQL, by which it learns how a commit ended whose answer was lost.
CREATE TABLE last_commits (node TEXT PRIMARY KEY, batch TEXT NOT NULL);

-- The calls in a provider's stored conversation that its client never got. The next turn has to answer them.
CREATE TABLE withheld_calls (conversation TEXT PRIMARY KEY, calls TEXT NOT NULL, at_ms BIGINT NOT NULL);

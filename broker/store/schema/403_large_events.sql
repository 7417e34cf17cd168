-- Finds the next large event without reading it. The number is `LARGE_CHARS` in journal/events.py.
CREATE INDEX large_events ON events (task_id, seq) WHERE LENGTH(data) > 32768;

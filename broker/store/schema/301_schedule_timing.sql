-- The cron and time zone that a schedule has had since `timing_ms`. It is empty once the schedule has left the config,
-- and null in a row from before this was kept.
ALTER TABLE schedule_ticks ADD COLUMN timing TEXT;
ALTER TABLE schedule_ticks ADD COLUMN timing_ms BIGINT NOT NULL DEFAULT 0;

"""`schedules:`."""

from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import field_validator

from broker.config.base import Section
from broker.shapes.tasks import TaskRequest


class ScheduleConfig(Section):
    cron: str
    timezone: ZoneInfo = ZoneInfo("UTC")
    principal: str
    """Whose task it is. Policy and budgets apply as if they had sent it."""
    task: TaskRequest

    @field_validator("cron")
    @classmethod
    def _five_fields(cls, cron: str) -> str:
        try:
            if len(cron.split()) == 5 and next(CronSim(cron, datetime(2024, 1, 1)), None):
                return cron
        except CronSimError:
            pass
        raise ValueError("give a cron line of five fields that is sometimes due, such as '0 9 * * mon-fri'")

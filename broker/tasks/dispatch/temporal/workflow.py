"""All that Temporal runs. It is given a task's id and its executor's name. Running workflows replay this code."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ACTIVITY = "work"
RETRIES = RetryPolicy(initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=5))


@workflow.defn(name="stretch", sandboxed=False)
class TaskWorkflow:
    """One run of one task. Temporal knows it by the name above, which open workflows depend on."""

    @workflow.run
    async def run(self, task_id: str, executor: str, heartbeat_timeout_s: float) -> None:
        await workflow.execute_activity(
            ACTIVITY,
            args=[task_id, executor],
            # The task's own timeout bounds the work.
            start_to_close_timeout=timedelta(days=365),
            heartbeat_timeout=timedelta(seconds=heartbeat_timeout_s),
            retry_policy=RETRIES,
        )

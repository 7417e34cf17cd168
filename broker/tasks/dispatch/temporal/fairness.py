"""Finds out whether Temporal lets teams take turns. No API says so, so a scratch queue is tried."""

import asyncio
from datetime import timedelta

from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollWorkflowTaskQueueRequest
from temporalio.client import Client
from temporalio.common import Priority

from broker.config.operations import ClusterConfig
from broker.util.ids import new_id

# A queue has four partitions by default. The burst is large enough that none runs out of it while it is sampled.
BURST, LATECOMERS, SAMPLED = 48, 12, 8
SETTLE_S = 1.0
TIMEOUT = timedelta(seconds=15)


async def is_on(client: Client, cluster: ClusterConfig) -> bool:
    """Whether latecomers get ahead of one key's burst. Raises `RPCError`. No worker runs these, and they time out."""
    queue = f"{cluster.name}/{new_id('doctor')}"

    async def start(key: str, number: int) -> None:
        await client.start_workflow(
            key,
            id=f"{queue}/{key}/{number}",
            task_queue=queue,
            priority=Priority(fairness_key=key),
            execution_timeout=TIMEOUT,
            rpc_timeout=TIMEOUT,
        )

    for keys in ["burst"] * BURST, [f"late{number}" for number in range(LATECOMERS)]:
        await asyncio.gather(*(start(key, number) for number, key in enumerate(keys)))
        await asyncio.sleep(SETTLE_S)
    request = PollWorkflowTaskQueueRequest(namespace=cluster.namespace, task_queue=TaskQueue(name=queue))
    for _ in range(SAMPLED):
        polled = await client.workflow_service.poll_workflow_task_queue(request, timeout=TIMEOUT)
        if polled.workflow_type.name.startswith("late"):
            return True
    return False

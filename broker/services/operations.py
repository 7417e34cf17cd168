"""What only an operator does to tasks: erasing them, and letting restored ones go on."""

from broker.errors import BrokerError
from broker.identity import Caller
from broker.ops import backup, retention
from broker.schemas.operations import ErasureRequest, ErasureView
from broker.schemas.tasks import TaskView
from broker.services import Services


async def erase(services: Services, caller: Caller, request: ErasureRequest) -> ErasureView:
    await services.authority.require(caller, "admin", "tasks")
    if request.session:
        session = await services.sessions.get(caller, request.session)
        await retention.erase_session(services.store, session, caller.principal)
        return ErasureView(erased=[session.id], unfinished=[])
    if request.calls_of:
        had_any = await retention.erase_calls_of(services.store, request.calls_of, caller.principal)
        return ErasureView(erased=[request.calls_of] if had_any else [], unfinished=[])
    if request.task:
        await services.tasks.readable(caller, request.task)
    found = await services.store.report(retention.select, request.task, request.labels)
    ended = [task_id for task_id, has_ended in found.items() if has_ended]
    await retention.erase(services.store, services.storage, ended, caller.principal)
    return ErasureView(erased=ended, unfinished=[task_id for task_id, has_ended in found.items() if not has_ended])


async def resume(services: Services, caller: Caller, task_id: str) -> TaskView:
    await services.authority.require(caller, "admin", "tasks")
    await services.tasks.readable(caller, task_id)
    if not await services.store.write(backup.release, task_id, caller.principal):
        raise BrokerError(409, "not_waiting_for_operator", "Only a task that was restored from a backup is resumed.")
    return await services.tasks.get(caller, task_id)

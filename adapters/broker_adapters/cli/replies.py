"""What the meter saw of an agent's last model call. Some agents pass off half a reply as their answer."""

from broker.executor import Done, Failed, Json, ModelFailed, ModelReplied, ModelRequested, Reply, Result, Run
from broker_adapters.cli.session import CUT_OFF

NO_ANSWER = Failed("The model gave no answer, again and again. Try another model.")


async def was_lost(run: Run) -> bool:
    """The provider began the reply and did not finish it. Unlike a refusal, that is worth another try."""
    failed = await run.last_event(ModelFailed)
    if not failed or failed.basis is None:
        return False
    replied = await run.last_event(ModelReplied)
    return not replied or replied.seq < failed.seq


async def latest(run: Run) -> Json:
    replied = await run.last_event(ModelReplied)
    return replied.reply if replied else {}


async def judged(run: Run, done: Done) -> Result:
    """The agent's answer, if the reply that it came from is one."""
    replied = await run.last_event(ModelReplied)
    if replied:
        requested = await run.last_event(ModelRequested)
        cap = requested.output_cap if requested and requested.call_id == replied.call_id else None
        ending = Reply(replied.call_id, replied.reply, cap).ending
        if ending.kind == "cut_off":
            return CUT_OFF
        if ending.kind == "faulty":
            return NO_ANSWER
        if ending.kind != "complete":
            return Failed(f"The model's last reply is no answer: it ended with {ending.reason[:500]}.")
    return done if done.output.strip() else NO_ANSWER

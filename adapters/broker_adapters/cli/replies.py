"""What the meter saw of an agent's last model call. Some agents pass off half a reply as their answer."""

from broker.executor import Json, ModelFailed, ModelReplied, Run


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


def is_cut_off(reply: Json) -> bool:
    match reply:
        case {"choices": [{"finish_reason": "length"}, *_]} | {"candidates": [{"finishReason": "MAX_TOKENS"}, *_]}:
            return True
    return reply.get("stop_reason") == "max_tokens" or reply.get("status") == "incomplete"

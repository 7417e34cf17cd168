"""Finds out what became of open pull requests, where no event has said so."""

import asyncio
import logging

from broker import forges
from broker.errors import BrokerError
from broker.journal import pull_requests
from broker.services import Services
from broker.tasks.delivery import outcome

log = logging.getLogger(__name__)

ASK_INTERVAL_S = 60
ASKED_AT_ONCE = 50


async def keep_asking(services: Services) -> None:
    while True:
        await asyncio.sleep(ASK_INTERVAL_S)
        try:
            await ask_about_pulls(services)
        except Exception:
            log.exception("pull requests will be asked about later")


async def ask_about_pulls(services: Services) -> None:
    store, config = services.store, services.runtime.config
    for row in await store.write(pull_requests.take_due, ASKED_AT_ONCE) if config.forges else ():
        try:
            pull = await forges.named(config, row["forge"]).pull(row["repo"], row["number"])
        except BrokerError as error:
            log.warning("a pull request cannot be read", extra={"url": row["url"], "error": error.detail})
        else:
            await store.write(outcome.record, services.runtime_ref, row["id"], pull.state)

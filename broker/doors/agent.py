"""What a confined process can reach: the meter and the gate, by task token, and nothing else."""

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from broker.doors import llm
from broker.sandbox.process import Door
from broker.services import Services


def agent_door(services: Services) -> Door:
    app = Starlette(routes=llm.routes(services, accept_keys=False))
    config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, ws="none", timeout_keep_alive=600)
    config.load()
    state = ServerState()
    return lambda: HttpToolsProtocol(config, state, {})

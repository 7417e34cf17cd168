"""Where a screen's connections lead: to the agent's own server, or to the hosts that policy permits."""

from collections.abc import Mapping, Sequence

from broker.errors import BrokerError
from broker.outbound import permitted_addresses
from broker.sandbox import proxy, socks
from broker.sandbox.interface import ProtocolFactory
from broker.sandbox.proxy import MAX_REFUSALS_KEPT, Proxy, Streams
from broker.sandbox.socks import SocksProxy
from broker.scope import CallScope
from broker.screen import preview, programs
from broker.screen.preview import Preview
from broker.store import Store


class Network(SocksProxy):
    """The browser's proxy. Desktop programs get the usual one beside it."""

    def __init__(self, store: Store, scope: CallScope) -> None:
        super().__init__(self._judge)
        self.preview = Preview()
        self.persons_refusals: list[str] | None = None
        """Set while a person has control. A password typed into the address bar is a host's name, so what is refused
        then is shown to them, and is neither recorded nor told to the agent."""
        self._store, self._scope = store, scope
        self._for_programs = Proxy(self._judge)

    @property
    def listeners(self) -> Mapping[int, ProtocolFactory]:
        return {socks.PORT: self.protocol, proxy.PORT: self._for_programs.protocol}

    def close(self) -> None:
        super().close()
        self._for_programs.close()

    async def connect(self, host: str, port: int) -> Streams:
        if host in programs.BROWSERS_OWN_HOSTS:
            raise ConnectionRefusedError
        # Whatever policy says, this name is never the broker's machine: all its ports share their cookies.
        if host != preview.HOST:
            return await super().connect(host, port)
        if streams := await self.preview.connect(port):
            return streams
        reason = f"Nothing listens at localhost:{port}. Only a server that screen_serve has started can."
        self._add(self.persons_refusals, reason)
        raise ConnectionRefusedError

    async def _judge(self, host: str, port: int) -> Sequence[str]:
        theirs = self.persons_refusals
        try:
            return await permitted_addresses(self._store, self._scope, host, port, records_refusal=theirs is None)
        except BrokerError as error:
            self._add(theirs, error.detail)
            raise

    def _add(self, persons_refusals: list[str] | None, reason: str) -> None:
        refusals = self.refusals if persons_refusals is None else persons_refusals
        if reason not in refusals:
            refusals.append(reason)
            del refusals[:-MAX_REFUSALS_KEPT]

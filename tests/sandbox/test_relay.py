"""Streams over one pair of pipes."""

import ast
import asyncio
import os
import socket
from pathlib import Path

import pytest

from broker.sandbox import linux
from broker.sandbox.container import relay
from broker.sandbox.container.relay import HEADER, WINDOW_BYTES, Relay


def end(incoming, outgoing):
    closed = asyncio.Event()
    return Relay(asyncio.get_running_loop(), incoming, outgoing, lambda *frame: None, closed.set), closed


async def stream(one_end, number):
    ours, relayed = socket.socketpair()
    one_end.add_socket(number, relayed.detach())
    return await asyncio.open_unix_connection(sock=ours)


async def test_a_stream_that_nobody_reads_stalls_no_other_and_loses_nothing():
    there, back = os.pipe(), os.pipe()
    (near, _), (far, far_closed) = end(back[0], there[1]), end(there[0], back[1])
    (_, flood), (flooded, _flooded) = await stream(near, 1), await stream(far, 1)
    (answers, ask), (questions, answer) = await stream(near, 2), await stream(far, 2)
    flood.write(data := os.urandom(20 * WINDOW_BYTES))
    flood.write_eof()
    for _ in range(50):
        ask.write(b"ping\n")
        answer.write(await questions.readline())
        assert await answers.readline() == b"ping\n"
    assert flood.transport.get_write_buffer_size() > len(data) / 2
    assert await flooded.read() == data
    near.close()
    await far_closed.wait()
    assert await questions.read() == b""


@pytest.mark.parametrize(
    "frames",
    [
        HEADER.pack(relay.DATA, 1, 2**31),
        HEADER.pack(relay.WRITTEN, 1, 1) + b"x",
        (HEADER.pack(relay.DATA, 1, WINDOW_BYTES) + bytes(WINDOW_BYTES)) * 8,
    ],
    ids=["too long", "no number", "over the window"],
)
async def test_a_wrong_frame_closes_the_relay(frames):
    (theirs, incoming), (_unread, outgoing) = socket.socketpair(), socket.socketpair()
    ours, closed = end(incoming.detach(), outgoing.detach())
    _kept = await stream(ours, 1)
    _, writer = await asyncio.open_unix_connection(sock=theirs)
    writer.write(frames)
    await closed.wait()
    assert not ours.sinks


def test_what_runs_in_a_container_is_python_3_8():
    for path in (linux.__file__, relay.__file__, Path(relay.__file__).with_name("supervisor.py")):
        assert ast.parse(Path(path).read_text(), feature_version=(3, 8)).body

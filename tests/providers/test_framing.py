from hypothesis import given
from hypothesis import strategies as st

from broker.providers.endpoints.framing import ServerSentEvents

LINES = st.sampled_from([b"event: x", b"event: data: y", b": data: note", b"data: 1", b"data:2", b"data:  data: 3"])


@given(st.lists(st.lists(LINES, min_size=1, max_size=3)), st.sampled_from([b"\n", b"\r\n"]), st.integers(1, 60))
def test_events_have_their_data_however_the_stream_is_cut(events, newline, size):
    stream, framing = b"".join(newline.join([*lines, b"", b""]) for lines in events), ServerSentEvents()
    found = [data for at in range(0, len(stream), size) for _, data in framing.events(stream[at : at + size])]
    data_lines = ([line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:")] for lines in events)
    assert found == [b"\n".join(lines) for lines in data_lines]

import pytest


@pytest.fixture
def no_crash(caplog):
    """Checks a reply, and the broker's log, which alone tells of a crash in mid-stream or in the background."""

    def no_crash(reply=None):
        crashes = [record for record in caplog.records if record.exc_info]
        caplog.clear()
        if crashes:
            raise crashes[0].exc_info[1]
        assert reply is None or "internal_error" not in reply.text

    return no_crash

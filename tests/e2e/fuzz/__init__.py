"""Damaged input to each parser of our own. BROKER_TEST_FUZZ sets the number of examples, and makes them random."""

import copy
import os

from hypothesis import HealthCheck, Phase, note, settings
from hypothesis import strategies as st

fuzz = settings(
    max_examples=int(os.getenv("BROKER_TEST_FUZZ", "60")),
    derandomize="BROKER_TEST_FUZZ" not in os.environ,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    database=None,
    # Examples are small already, and shrinking one against a live broker takes minutes.
    phases=[Phase.explicit, Phase.generate],
    report_multiple_bugs=False,
)
ODD_VALUES = st.sampled_from([None, True, -1, 0, 1.5, 1e300, 2**63, "", "x", "\0", [], [None], [[]], [{}], {}, {"": 1}])


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(data, value):
    """The value with up to three of its parts replaced or taken out."""
    value = copy.deepcopy(value)
    for _ in range(data.draw(st.integers(1, 3))):
        if found := list(places(value)):
            holder, key = found[data.draw(st.integers(0, len(found) - 1))]
            if data.draw(st.integers(0, 4)):
                holder[key] = copy.deepcopy(data.draw(ODD_VALUES))
            else:
                del holder[key]
    note(value)
    return value


def edited(text, alphabet):
    """The text with a few short stretches replaced."""

    def apply(edits):
        result = text
        for start, length, new in edits:
            result = result[:start] + new + result[start + length :]
        return result

    edit = st.tuples(
        st.integers(0, len(text)), st.integers(0, 3), st.lists(st.sampled_from(alphabet), max_size=4).map("".join)
    )
    return st.lists(edit, max_size=4).map(apply)

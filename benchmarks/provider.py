"""The benchmarks' model provider, in a process of its own. It prints its URL and serves until stdin closes."""

import sys

from broker.testing import Asked, ScriptedProvider, Turn, calls, says

DELAY_S = float(sys.argv[1])
REFERENCE = [calls("read_file", {"path": name}, delay_s=DELAY_S) for name in ("a.txt", "b.txt")]
ANSWER = says("Done.", delay_s=DELAY_S)
LONG_ANSWER = says("word " * 100, chunks=100, output_tokens=100, delay_s=DELAY_S)
COMMAND = calls("bash", {"command": "make test"}, text="word " * 20, chunks=20, delay_s=DELAY_S)


def script(asked: Asked) -> Turn:
    if not asked.tools:
        return LONG_ANSWER
    if "bash" in asked.tools:
        return COMMAND
    return REFERENCE[asked.step] if asked.step < len(REFERENCE) else ANSWER


with ScriptedProvider(script, strict=False, keep_records=False) as provider:
    print(provider.url, flush=True)
    sys.stdin.read()

"""Runs the data detectors over folders of source code, or recorded exchanges, and prints what they find.

python -m benchmarks.false_alarms FOLDER... [EXCHANGES.jsonl.gz]
"""

import gzip
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from broker.config.data_classes import DataClassConfig
from broker.meter.detection import found_in
from broker.policy.detectors import DETECTORS

SOURCE = (".py", ".js", ".ts", ".c", ".h", ".go", ".rs", ".java", ".sh", ".md", ".yaml", ".yml", ".toml", ".json")
# About the most that an agent reads of one file.
MAX_BYTES = 256_000
CLASSES = tuple((name, DataClassConfig(detect=(name,))) for name in DETECTORS)


def samples(path: Path) -> Iterator[tuple[str, object]]:
    if path.is_file():
        with gzip.open(path, "rt") as lines:
            for exchange in map(json.loads, lines):
                yield f"{exchange['conversation']} #{exchange['turn']}", exchange["request"]
        return
    for file in sorted(path.rglob("*")):
        if file.suffix in SOURCE and file.is_file() and file.stat().st_size <= MAX_BYTES:
            yield str(file.relative_to(path)), file.read_text(errors="replace")


def main(paths: list[str]) -> None:
    for path in paths:
        count = size = flagged = seconds = 0
        for name, sample in samples(Path(path)):
            started = time.process_time()
            found = found_in(sample, CLASSES)
            seconds += time.process_time() - started
            count, size, flagged = count + 1, size + len(str(sample)), flagged + bool(found)
            if found:
                print(f"  {name}: {', '.join(detector for detector, _ in found)}")
        print(f"{path}: {flagged} of {count} flagged, {size / 1e6:.0f} MB at {size / 1e6 / seconds:.0f} MB/s")


if __name__ == "__main__":
    main(sys.argv[1:])

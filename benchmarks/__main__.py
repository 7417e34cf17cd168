"""Runs the suites named on the command line, or all of them, and prints one table."""

import pkgutil
import sys
from importlib import import_module

from benchmarks import suites


def main() -> None:
    names = sys.argv[1:] or [module.name for module in pkgutil.iter_modules(suites.__path__)]
    print("| Work | Broker | Compared with | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    for name in names:
        for figure in import_module(f"{suites.__name__}.{name}").measure():
            print(figure.row(), flush=True)


main()

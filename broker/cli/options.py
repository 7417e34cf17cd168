from pathlib import Path
from typing import Annotated, Literal

import typer

DEFAULT_CONFIG = Path("config/broker.yaml")

ConfigFile = Annotated[Path, typer.Option("--config", envvar="BROKER_CONFIG", help="The config file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Since = Annotated[
    Literal["task", "thread"], typer.Option(help="`thread` takes in the changes of the tasks that this one follows.")
]

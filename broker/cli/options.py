from pathlib import Path
from typing import Annotated, Literal

import typer

DEFAULT_CONFIG = Path("config/broker.yaml")

ConfigFile = Annotated[Path, typer.Option("--config", envvar="BROKER_CONFIG", help="The config file.")]
TableFile = Annotated[
    Path | None, typer.Option("--output", "-o", dir_okay=False, help="Write NAME.xlsx or NAME.csv instead.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Since = Annotated[
    Literal["task", "thread"], typer.Option(help="`thread` takes in the changes of the tasks that this one follows.")
]

"""Fetches one commit in a sandbox of its own, the only one that ever holds the credential."""

import base64
from pathlib import Path

from broker.config import Config
from broker.config.workspaces import GitCredential
from broker.executor import ProcessError
from broker.sandbox import proxy
from broker.sandbox.interface import ProcessSpec
from broker.sandbox.process import confine, run_script

# A small repository can unpack to any size, so its tree is measured before it is checked out.
SCRIPT = """
set -eo pipefail
git init -q --template= -b main
git fetch -q --depth 1 --no-tags -- "$1" "$2"
git ls-tree -r -l FETCH_HEAD | awk -v bytes="$3" -v files="$4" '(size += $4) > bytes || NR > files { exit 1 }' ||
  { echo "It is over sandbox.max_workspace_mb or sandbox.max_workspace_files." >&2; exit 1; }
git reset -q --hard FETCH_HEAD
git config user.name agent
git config user.email agent@localhost
git rev-parse HEAD
"""


async def clone(
    config: Config, url: str, ref: str, folder: Path, credential: GitCredential | None, permit: proxy.Permit
) -> str:
    """Returns the commit's id. Raises `ProcessError`."""
    # A redirect would take the credential along.
    settings = {"http.followRedirects": "false" if credential else "initial"}
    if credential:
        login = f"{credential.username}:{credential.token.get_secret_value()}"
        settings["http.extraHeader"] = f"Authorization: Basic {base64.b64encode(login.encode()).decode()}"
    env = proxy.ENVIRONMENT | {"no_proxy": "", "NO_PROXY": "", "GIT_CONFIG_COUNT": str(len(settings))}
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_ALLOW_PROTOCOL": "http:https"}
    for number, (key, value) in enumerate(settings.items()):
        env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    limits, way_out = config.sandbox, proxy.Proxy(permit)
    argv = [
        "bash",
        "-c",
        SCRIPT,
        "clone",
        url,
        ref,
        str(limits.max_workspace_mb * 2**20),
        str(limits.max_workspace_files),
    ]
    spec = ProcessSpec(argv, folder, scratch=folder.parent, env=env, listeners={proxy.PORT: way_out.protocol})
    try:
        return await run_script(confine(config, spec), "The clone")
    except ProcessError as error:
        hint = " A private repository needs an entry in `git_credentials`." if "Username" in str(error) else ""
        raise ProcessError(" ".join(way_out.refusals) or f"{error}{hint}") from None
    finally:
        way_out.close()

"""Talks to a git server from a sandbox of its own, the only one that ever holds the credential."""

import base64
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from broker.config import Config
from broker.config.workspaces import GitCredential
from broker.executor import ProcessError
from broker.sandbox import proxy
from broker.sandbox.interface import ProcessSpec, ProtocolFactory
from broker.sandbox.process import confine, run_script

# A small repository can unpack to any size, so its tree is measured before it is checked out.
CLONE = r"""
set -eo pipefail
git init -q --template= -b main
git fetch -q --depth "$3" -- "$1" "+$2:refs/start"
git ls-tree -r -l refs/start | awk -v bytes="$4" -v files="$5" '(size += $4) > bytes || NR > files { exit 1 }' ||
  { echo "It is over sandbox.max_workspace_mb or sandbox.max_workspace_files." >&2; exit 1; }
GIT_LFS_SKIP_SMUDGE=1 git reset -q --hard refs/start
git update-ref -d refs/start
git config user.name agent
git config user.email agent@localhost
git config remote.origin.url "$1"
git rev-parse HEAD
git ls-files -- ':(attr:filter=lfs)' | wc -l
[ -f .gitmodules ] || exit 0
git submodule -q init || true
{ git config -f .gitmodules --name-only --get-regexp '^submodule\..*\.path$' || true; } | while read -r key; do
  path=$(git config -f .gitmodules "$key")
  read -r mode commit _ < <(git ls-files -s -- ":(literal)$path") && [ "$mode" = 160000 ] || continue
  printf '%s\t%s\t%s\n' "$commit" "$(git config -f .gitmodules "${key%.path}.url")" "$path"
done
"""
PULL_LFS = """
set -e
git lfs version >/dev/null 2>&1 || { echo "The sandbox has no git-lfs." >&2; exit 1; }
git lfs install --local --skip-repo
git -c core.hooksPath=/tmp/hooks -c lfs.transfer.maxretries=2 lfs pull origin
"""
LOGIN = '!f() { echo "username=$LOGIN_NAME"; echo "password=$LOGIN_TOKEN"; }; f'


class Submodule(NamedTuple):
    commit: str
    url: str
    path: str


class Cloned(NamedTuple):
    commit: str
    has_lfs: bool
    submodules: list[Submodule]


@dataclass(frozen=True)
class Remote:
    """A repository on a server, as one task may reach it. Its calls raise `ProcessError`."""

    config: Config
    url: str
    credential: GitCredential | None
    permit: proxy.Permit
    scratch: Path

    async def commits(self, ref: str, folder: Path) -> tuple[str | None, str | None]:
        """That of a ref, and that of the default branch. It also proves that the task may read the repository."""
        listed = await self._run('git ls-remote -- "$1" HEAD "$2" "$2^{}"', folder, ref)
        found = {name: commit for commit, _, name in (line.partition("\t") for line in listed.splitlines())}
        # In the order in which git tries them.
        names = (f"{prefix}{ref}{end}" for prefix in ("", "refs/", "refs/tags/", "refs/heads/") for end in ("^{}", ""))
        default = found.get("HEAD")
        return next((found[name] for name in names if name in found), default if ref == default else None), default

    async def clone(self, ref: str, depth: int, folder: Path) -> Cloned:
        limits = self.config.sandbox
        printed = await self._run(
            CLONE, folder, ref, depth, limits.max_workspace_mb * 2**20, limits.max_workspace_files
        )
        commit, in_lfs, *lines = printed.split("\n")
        submodules = [Submodule(*line.split("\t", 2)) for line in lines if line.count("\t") >= 2]
        return Cloned(commit, int(in_lfs) > 0, submodules)

    async def pull_lfs(self, folder: Path) -> None:
        await self._run(PULL_LFS, folder, is_lfs=True)

    async def _run(self, script: str, folder: Path, *arguments: object, is_lfs: bool = False) -> str:
        # A redirect would take the credential along.
        settings = {"http.followRedirects": "false" if self.credential else "initial"}
        env = proxy.ENVIRONMENT | {"no_proxy": "", "NO_PROXY": ""}
        env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_ALLOW_PROTOCOL": "http:https"}
        if self.credential:
            name, token = self.credential.username, self.credential.token.get_secret_value()
            if is_lfs:
                # LFS goes to whichever hosts the server or the repository names, and a header would go there too.
                env |= {"LOGIN_NAME": name, "LOGIN_TOKEN": token}
                settings[f"credential.{'/'.join(self.url.split('/')[:3])}.helper"] = LOGIN
            else:
                login = base64.b64encode(f"{name}:{token}".encode()).decode()
                settings["http.extraHeader"] = f"Authorization: Basic {login}"
        env["GIT_CONFIG_COUNT"] = str(len(settings))
        for number, (key, value) in enumerate(settings.items()):
            env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        way_out, argv = proxy.Proxy(self.permit), ["bash", "-c", script, "clone", self.url, *map(str, arguments)]
        listeners: dict[int, ProtocolFactory] = {proxy.PORT: way_out.protocol}
        # git-lfs uses no proxy for a server on this machine.
        if is_lfs and (url := urlsplit(self.url)).hostname in ("localhost", "127.0.0.1") and url.port:
            listeners.setdefault(url.port, partial(way_out.protocol, (url.hostname, url.port)))
        spec = ProcessSpec(argv, folder, scratch=self.scratch, env=env, listeners=listeners)
        try:
            with way_out:
                return await run_script(confine(self.config, spec), "git lfs pull" if is_lfs else "The clone")
        except ProcessError as error:
            hint = " A private repository needs an entry in `git_credentials`." if "Username" in str(error) else ""
            raise ProcessError(" ".join(way_out.refusals) or f"{error}{hint}") from None

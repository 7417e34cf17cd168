"""What happens on a forge, in the broker's terms. Repositories are `OWNER/NAME`, in lower case."""

from typing import Annotated

from msgspec import Meta, Struct

Number = Annotated[int, Meta(ge=0, lt=2**31)]
"""Of an issue or a pull request. The database holds no larger one."""


class Account(Struct):
    """Its id never changes, while its name can pass to someone else."""

    id: str
    name: str


class Issue(Struct):
    """An issue or a pull request, as it read when the event was sent."""

    repo: str
    number: Number
    title: str
    body: str
    is_pull: bool


class Labelled(Struct, tag=True):
    """Someone has changed its labels. `Forge.added_labels` says which of these are new."""

    issue: Issue
    by: Account
    labels: list[str]
    updated_at: str | None = None


class Said(Struct, tag=True):
    """A new comment, or the text of a new issue."""

    issue: Issue
    by: Account
    text: str
    labels: tuple[str, ...] = ()
    """Those that a new issue was opened with. They come as an event of their own too."""


class Reviewed(Struct, tag=True):
    """A review that is not an approval."""

    issue: Issue
    by: Account
    text: str
    review_id: int | None


class CiFailed(Struct, tag=True):
    """A run of CI has failed on a commit."""

    repo: str
    commit: str
    summary: str
    run_id: int | None = None


class PullChanged(Struct, tag=True):
    """It was merged, closed or reopened. Events can come out of order, so the forge is asked which."""

    repo: str
    number: Number


ForgeEvent = Labelled | Said | Reviewed | CiFailed | PullChanged

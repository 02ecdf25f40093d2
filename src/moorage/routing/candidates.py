"""The workers that a request may go to, when that is not simply all the available ones."""

from collections.abc import Collection, Iterable

from moorage.model.errors import MoorageError
from moorage.model.fields import quote
from moorage.routing import rendezvous
from moorage.routing.accounts import WorkerAccount

_FULL = "every worker that would do is at its cap"


class Unroutable(MoorageError):
    """A request has no worker. `code` is `at_capacity`, `no_worker` or `unknown_model`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return self.message


def usable(
    members: Iterable[WorkerAccount], pin: str | None, avoid: Collection[str]
) -> list[WorkerAccount]:
    wanted = [
        account
        for account in members
        if account.in_service
        and pin in (None, account.worker.name)
        and account.worker.name not in avoid
    ]
    if not wanted:
        which = "no worker is" if pin is None else f"the worker {quote(pin)} is not"
        raise Unroutable("no_worker", f"{which} in service")
    # Where every worker is inhibited, try one anyway. The same goes for overloaded ones.
    healthy = [account for account in wanted if account.inhibited_until is None] or wanted
    not_overloaded = [account for account in healthy if account.overloaded_until is None] or healthy
    below_cap = [account for account in not_overloaded if account.in_flight < account.cap]
    if not below_cap:
        raise Unroutable("at_capacity", _FULL)
    return below_cap


def none_available(members: Iterable[WorkerAccount], *, has_prefillers: bool) -> Unroutable:
    """Where none is inhibited or overloaded, this needs no list of them all."""
    if any(account.in_service for account in members):
        return Unroutable("at_capacity", _FULL)
    return Unroutable(
        "no_worker", "no worker is in service" + ", except to prefill" * has_prefillers
    )


def for_retry(candidates: list[WorkerAccount]) -> list[WorkerAccount]:
    """Workers that fail fast look idle, so two of them would get each other's retries."""
    return [account for account in candidates if not account.failed_last] or candidates


def for_session(candidates: list[WorkerAccount], session: str | bytes) -> WorkerAccount:
    hashed = rendezvous.stable_hash(session)
    return max(candidates, key=lambda account: rendezvous.score(account.name_hash, hashed))

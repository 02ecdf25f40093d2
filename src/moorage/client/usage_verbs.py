"""The verbs about the past, which only a server keeps."""

from collections.abc import Sequence
from datetime import date

from moorage.client.calls import api_path, fetch
from moorage.client.exchange import Steps
from moorage.client.methods import verb
from moorage.formats.bodies import Page
from moorage.model import fields, limits
from moorage.model.usage import HistoryEntry, Usage

PAGE = 1_000


class UsageVerbs:
    @verb
    def usage(
        self,
        *,
        by: str | Sequence[str] = "tenant",
        since: date | str | None = None,
        until: date | str | None = None,
        tenant: str | None = None,
    ) -> Steps[Usage]:
        """As `UsageMeter.usage`, up to now."""
        keys = by if isinstance(by, str) else ",".join(by)
        days = {"since": since and str(since), "until": until and str(until)}
        return fetch(Usage, "GET", api_path("usage"), by=keys, tenant=tenant, **days)

    @verb
    def history(
        self,
        name: str | None = None,
        *,
        tenant: str | None = None,
        node: str | None = None,
        limit: int | None = 100,
    ) -> Steps[list[HistoryEntry]]:
        """The last `limit` steps, or with None all of them, oldest first."""
        wanted = fields.optional("limit", fields.whole, limit, 1, limits.AMOUNT) or limits.AMOUNT
        entries: list[HistoryEntry] = []
        query: dict[str, object] = {"name": name, "tenant": tenant, "node": node}
        while len(entries) < wanted:
            query["limit"] = min(wanted - len(entries), PAGE)
            page = yield from fetch(Page[HistoryEntry], "GET", api_path("history"), **query)
            entries += page.items
            if page.next is None:
                break
            query["after"] = page.next
        return entries[::-1]

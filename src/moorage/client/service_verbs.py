"""The verbs about deployments and logs."""

from collections.abc import Iterable, Mapping

from moorage.client.exchange import Steps
from moorage.client.methods import blocking, verb
from moorage.client.verbs import _all_pages, _fetch, _items, _path, _send_only
from moorage.formats.bodies import Applied, Items, LogAnswer, LogRequest, Page
from moorage.model import fields
from moorage.model.deployments import Deployment, DeploymentState, Difference
from moorage.model.life import Duration
from moorage.model.node import Node
from moorage.model.programs import Log
from moorage.model.tenant import Tenant

LOG_POLL_SECONDS = 30


class ServiceVerbs:
    @verb
    def apply(
        self,
        *,
        nodes: Iterable[Node] | None = None,
        tenants: Iterable[Tenant] | None = None,
        deployments: Iterable[Deployment] | None = None,
        prune: bool = False,
        dry_run: bool = False,
        tenant: str | None = None,
    ) -> Steps[list[Difference]]:
        """A tenant may give only deployments. Those that name no tenant are of `tenant`."""
        kinds = {"nodes": nodes, "tenants": tenants, "deployments": deployments}
        body = {kind: fields.listed(kind, own) for kind, own in kinds.items() if own is not None}
        options = {"prune": prune, "dry_run": dry_run}
        applied = yield from _fetch(Applied, "POST", _path("apply"), body | options, tenant=tenant)
        return applied.differences

    @verb
    def scale(
        self, name: str, replicas: int | Mapping[str, Duration], *, tenant: str | None = None
    ) -> Steps[DeploymentState]:
        path = _path("deployments/{}/scale", name)
        return _fetch(DeploymentState, "POST", path, {"replicas": replicas}, tenant=tenant)

    @verb
    def restart(self, name: str, *, tenant: str | None = None) -> Steps[DeploymentState]:
        return _fetch(DeploymentState, "POST", _path("deployments/{}/restart", name), tenant=tenant)

    @verb
    def rollback(self, name: str, *, tenant: str | None = None) -> Steps[DeploymentState]:
        return _fetch(
            DeploymentState, "POST", _path("deployments/{}/rollback", name), tenant=tenant
        )

    @verb
    def remove_deployment(self, name: str, *, tenant: str | None = None) -> Steps[None]:
        return _send_only("DELETE", _path("deployments/{}", name), tenant=tenant)

    @verb
    def deployment(self, name: str, *, tenant: str | None = None) -> Steps[DeploymentState]:
        return _fetch(DeploymentState, "GET", _path("deployments/{}", name), tenant=tenant)

    @verb
    def deployments(self, *, tenant: str | None = None) -> Steps[list[DeploymentState]]:
        """By tenant and name."""
        return _all_pages(Page[DeploymentState], _path("deployments"), tenant=tenant)

    @verb
    def logs(
        self,
        name: str,
        *,
        tenant: str | None = None,
        id: int | None = None,
        after: int | None = None,
    ) -> Steps[Log]:
        """The end of a workload's output. Pass `next` as `after` for what follows, or 0 for the start."""
        return _fetch(
            Log, "GET", _path("workloads/{}/logs", name), tenant=tenant, id=id, after=after
        )


@blocking
def next_log_request(_: object, node: str, answer: LogAnswer | None) -> Steps[LogRequest | None]:
    """For an agent alone, so it is no method of the clients."""
    path, poll = (
        _path("nodes/{}/logs", node),
        {"wait": LOG_POLL_SECONDS, "holds_for": LOG_POLL_SECONDS},
    )
    return next(
        iter((yield from _items(Items[LogRequest], "POST", path, {"answer": answer}, **poll))), None
    )

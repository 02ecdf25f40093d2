"""The verbs about deployments and logs."""

from collections.abc import Iterable, Mapping

from moorage.client.calls import api_path, fetch, fetch_items, fetch_pages, send
from moorage.client.exchange import Steps
from moorage.client.methods import blocking, verb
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
        applied = yield from fetch(
            Applied, "POST", api_path("apply"), body | options, tenant=tenant
        )
        return applied.differences

    @verb
    def scale(
        self, name: str, replicas: int | Mapping[str, Duration], *, tenant: str | None = None
    ) -> Steps[DeploymentState]:
        path = api_path("deployments/{}/scale", name)
        return fetch(DeploymentState, "POST", path, {"replicas": replicas}, tenant=tenant)

    @verb
    def restart(self, name: str, *, tenant: str | None = None) -> Steps[DeploymentState]:
        return fetch(
            DeploymentState, "POST", api_path("deployments/{}/restart", name), tenant=tenant
        )

    @verb
    def rollback(self, name: str, *, tenant: str | None = None) -> Steps[DeploymentState]:
        return fetch(
            DeploymentState, "POST", api_path("deployments/{}/rollback", name), tenant=tenant
        )

    @verb
    def remove_deployment(self, name: str, *, tenant: str | None = None) -> Steps[None]:
        return send("DELETE", api_path("deployments/{}", name), tenant=tenant)

    @verb
    def deployment(self, name: str, *, tenant: str | None = None) -> Steps[DeploymentState]:
        return fetch(DeploymentState, "GET", api_path("deployments/{}", name), tenant=tenant)

    @verb
    def deployments(self, *, tenant: str | None = None) -> Steps[list[DeploymentState]]:
        """By tenant and name."""
        return fetch_pages(Page[DeploymentState], api_path("deployments"), tenant=tenant)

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
        return fetch(
            Log, "GET", api_path("workloads/{}/logs", name), tenant=tenant, id=id, after=after
        )


@blocking
def next_log_request(_: object, node: str, answer: LogAnswer | None) -> Steps[LogRequest | None]:
    """For an agent alone, so it is no method of the clients."""
    poll = {"wait": LOG_POLL_SECONDS, "holds_for": LOG_POLL_SECONDS}
    path, body = api_path("nodes/{}/logs", node), {"answer": answer}
    requests = yield from fetch_items(Items[LogRequest], "POST", path, body, **poll)
    return requests[0] if requests else None

"""Every route against every role, and against another tenant."""

import re
import time

import pytest

from moorage import Conflict, Denied, Deployment, Gang, InvalidInput, Node, NotFound, Workload
from moorage.model.access import new_secret
from moorage.server.routes import ROUTES

ROLES = ("admin", "read-only", "tenant", "gateway", "node", "join")

# Written out apart from the server's own table. An administrator may call all but `join`.
READS = """peek peek_gang explain rank capacity placement placements node nodes assignments drain_status
    pick queue summary tenants changes service services gateways overview gang gangs waiting shares
    victims usage history deployments deployment search workload_list line timeline drain_list leaving
    event_list"""
ALLOWED = {
    "read-only": f"{READS} stranded rollouts snapshot settings",
    "tenant": f"""{READS} place place_all confirm renew pause resume stop release put_node remove_node
        update_node report heartbeat drain undrain create_token tokens revoke_token place_gang
        release_gang set_priority apply scale restart rollback remove_deployment logs
        place_each confirm_each release_each""",
    "gateway": "service gateway_heartbeat sign_off_gateway",
    "node": "join heartbeat assignments serve_logs",
    "join": "join",
}
BODIES = {
    "place_all": {"workloads": [{"name": "w", "node": "rival.secret-node"}]},
    "place_each": {"workloads": [{"name": "w", "node": "rival.secret-node"}]},
    "confirm_each": {"workloads": [{"name": "secret-job"}]},
    "release_each": {"workloads": [{"name": "secret-job"}]},
    "update_settings": {"settings": {}},
    "place_gang": {"members": [{"name": "m", "node": "rival.secret-node"}]},
    "peek_gang": {"members": [{"name": "m", "node": "rival.secret-node"}]},
    "victims": {"workload": {"name": "w", "cpu": 4}},
    "set_priority": {"priority": 5},
    "extend": {"by": "1h"},
    "stranded": {"workloads": []},
    "adopt": {"workload": {"name": "adopted"}},
    "join": {"node": {"name": "own"}, "credential_sha256": "0" * 64},
    "gateway_heartbeat": {"service": "chat"},
    "scale": {"replicas": 0},
    "move": {"to": "n"},
    "roll": {"nodes": []},
    "create_token": {"role": "join"},
}


def call(server, route, secret, name, query="", **body):
    path = re.sub(r"\{\w+\}", name, route.path)
    query += "&follow=false" * ("follow" in route.query) + "&after=0" * (route.path == "/v1/events")
    headers = {"authorization": f"Bearer {secret}".strip()}
    given = BODIES.get(route.function.__name__, {}) | body if route.body else None
    return server.http.request(route.method, f"{path}?{query}", json=given, headers=headers)


def join(server, name, **fields):
    secret = new_secret()
    server.client_of("join", **fields).join(Node(name, cpu=4), secret)
    return secret


def test_every_route_against_every_role(serve):
    server = serve()
    for role in ROLES:
        fields = {"tenant": "acme"} if role == "tenant" else {}
        secret = (
            join(server, "mine")
            if role == "node"
            else server.admin.create_token(role, **fields).secret
        )
        for route in ROUTES:
            verb = route.function.__name__
            allowed = (
                verb not in ("join", "serve_logs")
                if role == "admin"
                else verb in [*ALLOWED[role].split(), "whoami"]
            )
            status = call(server, route, secret, "mine" if role == "node" else "thing").status_code
            assert (status != 403, status < 500, status != 401) == (allowed, True, True), (
                role,
                verb,
            )
        metrics = server.http.get("/metrics", headers={"authorization": f"Bearer {secret}"})
        assert metrics.status_code == (200 if role in ("admin", "read-only") else 403)


def test_no_route_answers_without_a_good_token(serve):
    server = serve()
    revoked, expired = (
        server.admin.create_token("admin"),
        server.admin.create_token("admin", ttl=0.01),
    )
    server.admin.revoke_token(revoked.id)
    time.sleep(0.02)
    for secret in ("", "wrong", revoked.secret, revoked.id, expired.secret):
        assert {call(server, route, secret, "x").status_code for route in ROUTES} == {401}
    paths = "/healthz", "/readyz", "/openapi.json", "/metrics"
    assert [server.http.get(p, headers={"authorization": ""}).status_code for p in paths] == [
        200,
        200,
        200,
        401,
    ]


def test_no_route_shows_or_touches_what_is_another_tenants(serve):
    server = serve()
    server.admin.put_node(Node("shared", cpu=4, heartbeat=False))
    server.admin.put_tenant("rival", tenancy="either")
    rival = server.client_of("tenant", tenant="rival", name="secret-token")
    rival.put_node(Node("secret-node", cpu=4, labels={"secret-label": "x"}, heartbeat=False))
    rival.place(Workload("secret-job", cpu=1))
    rival.place(Workload("secret-guest", cpu=1, tenancy="shared"))
    rival.place(Workload("secret-waiter", cpu=99, wait=True))
    rival.place_gang(Gang("secret-job", [Workload("secret-member", cpu=99)], wait=True))
    rival.place_gang(Gang("secret-gang", [Workload("secret-runner", cpu=1)]))
    rival.apply(
        deployments=[Deployment("secret-job", workload={"cpu": 99, "env": {"A": "secret-"}})]
    )
    join_token = rival.create_token("join", name="secret-join")

    def theirs():
        return rival.nodes(), rival.placements(), rival.tenants(), rival.tokens(), rival.changes(0)

    before = theirs()
    spies = (
        server.admin.create_token("tenant", tenant="acme").secret,
        join(server, "mine", tenant="acme"),
    )
    for secret in spies:
        for route in ROUTES:
            for name in ("secret-job", "rival.secret-node", "rival", join_token.id):
                answer = call(server, route, secret, name)
                echoed = re.sub(r"secret-job|rival\.secret-node", "", answer.text)
                assert "secret-" not in echoed, (route.path, answer.text)
                if "tenant" in route.query:
                    assert call(server, route, secret, name, "tenant=rival").status_code in (
                        400,
                        403,
                    )
                if route.body in (Workload, Node):
                    assert call(server, route, secret, name, tenant="rival").status_code == 403
    assert theirs() == before


def test_a_tenant_cannot_tell_another_tenants_things_from_none(serve):
    server = serve()
    rival, acme = (server.client_of("tenant", tenant=name) for name in ("rival", "acme"))
    rival.put_node(Node("box", heartbeat=False))
    rival.place(Workload("job", tenancy="dedicated"))
    assert (
        acme.nodes(),
        acme.placements(),
        acme.changes(0),
        acme.pick(9),
        acme.rank(Workload("w")),
    ) == ([],) * 5
    assert not any(acme.summary().nodes.values())
    for look in (lambda: acme.node("rival.box"), lambda: acme.placement("job")):
        with pytest.raises(NotFound):
            look()
    assert acme.put_node(Node("box")).name == "acme.box"


@pytest.mark.parametrize("at", [None, "6h"])
def test_a_tenant_cannot_lift_an_administrators_hold(serve, at):
    server = serve()
    acme = server.client_of("tenant", tenant="acme")
    acme.put_node(Node("box"))
    server.admin.drain("acme.box", reason="bad gpu", at=at)
    acme.drain("box", at=at)
    status = acme.undrain("box")
    assert [hold.owner for hold in (status.planned if at else status.holds)] == ["admin"]
    for escape in (
        lambda: acme.undrain("box", owner="admin"),
        lambda: acme.undrain("box", force=True),
        lambda: acme.remove_node("box"),
    ):
        with pytest.raises(Denied):
            escape()


def test_joining_is_safe_to_repeat_and_cannot_take_over_a_node(serve):
    server = serve()
    joiner, secret = server.client_of("join", tenant="acme"), new_secret()
    first = joiner.join(Node("box"), secret)
    assert (first.name, first.node.tenant) == ("acme.box", "acme")
    assert joiner.join(Node("box"), secret).credential.id == first.credential.id
    for name, other in (("box", new_secret()), ("another", secret)):
        with pytest.raises(Conflict):
            joiner.join(Node(name), other)
    server.client(secret).heartbeat("box")
    server.admin.remove_node("acme.box")
    with pytest.raises(Denied):
        server.client(secret).heartbeat("box")


def test_only_an_address_that_an_administrator_allowed_or_set_is_taken(serve):
    server = serve(allowed_networks=["192.0.2.0/24"])
    acme = server.client_of("tenant", tenant="acme")
    assert acme.put_node(Node("box", address="192.0.2.7")).node.address == "192.0.2.7"
    for address in ("198.51.100.1", "host.example"):
        with pytest.raises(Denied, match="allowed_networks"):
            acme.put_node(Node("box", address=address))
    server.admin.put_node(Node("acme.box", tenant="acme", address="host.example"))
    assert acme.put_node(Node("box", cpu=1)).node.address == "host.example"


def test_the_last_administrator_cannot_be_revoked(serve):
    admin = serve().admin
    admin.create_token("admin", ttl="1h")
    with pytest.raises(Conflict, match="last administrator"):
        admin.revoke_token(admin.whoami().id)


def test_describing_a_tenants_node_anew_does_not_share_it(serve):
    server = serve()
    join(server, "box", tenant="acme")
    assert server.admin.put_node(Node("acme.box", cpu=8)).node.tenant == "acme"
    assert server.admin.put_node(Node("acme.box", tenant="bolt")).credential is None


def test_only_a_join_token_named_after_a_node_can_take_it_over(serve):
    server = serve()
    server.admin.put_node(Node("vault", heartbeat=False))
    with pytest.raises(Conflict):
        join(server, "vault")
    assert server.client_of("join", name="vault").join(Node("vault"), new_secret()).credential


def test_a_tenant_cannot_use_up_the_kinds_of_resource(serve):
    acme = serve().client_of("tenant", tenant="acme")
    with pytest.raises(InvalidInput, match="a tenant is limited"):
        acme.put_node(Node("box", extended={f"r{i}": 1 for i in range(200)}))
    for batch in range(20):
        acme.put_node(Node("box", extended={f"r{batch}-{i}": 1 for i in range(16)}))
        acme.remove_node("box")
    assert acme.put_node(Node("box", extended={"fpga": 1})).free == {"fpga": 1}

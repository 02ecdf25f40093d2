from moorage import Node
from moorage.server.leadership import idempotency


def test_one_owners_flood_does_not_push_out_anothers_keys_and_all_expire(clock, monkeypatch):
    monkeypatch.setattr(idempotency, "KEPT_BYTES", 10_000)
    kept = idempotency.ReplyCache(lambda row: None, clock)
    kept.add("quiet/key", "request", b"{}")
    for number in range(100):
        kept.add(f"loud/{number}", "request", b"x" * 1_000)
    assert [bool(kept.find(key, "request")) for key in ("quiet/key", "loud/0", "loud/99")] == [
        True,
        False,
        True,
    ]
    clock.now += idempotency.KEPT_SECONDS + 1
    kept.forget_expired()
    assert kept.find("quiet/key", "request") is None


def test_a_repeated_drain_of_one_gpu_is_answered_about_that_gpu(serve):
    server = serve()
    server.admin.put_node(Node("a", gpu=4, heartbeat=False))
    call = {"json": {"gpus": [3]}, "headers": {"idempotency-key": "k"}}
    first, second = (server.http.put("/v1/nodes/a/holds/admin", **call).json() for _ in range(2))
    assert (first["state"], first["gpus"], second) == ("drained", [3], first)

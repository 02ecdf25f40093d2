"""Each parser that we wrote, with inputs to start from. It may refuse bytes only in its own words."""

import json
import warnings
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import msgspec

from moorage import InvalidInput, Node, Workload
from moorage.formats import read_fleet, read_workloads, wire
from moorage.formats.slurm import hostlists, slurm_nodes
from moorage.formats.text import disk
from moorage.formats.text.document import FileWarning
from moorage.gateway.body import json_fields, prompts
from moorage.gateway.engines import loads, sglang, vllm
from moorage.gateway.engines.dialect import NoEvents
from moorage.gateway.http.replies import ReplyReader, is_one_chunk
from moorage.gateway.http.requests import Request, RequestReader
from moorage.gateway.keys import rewriting
from moorage.gateway.usage.reply_usage import ReplyUsage
from moorage.model import life, quantities, selectors
from tests.gateway import test_cache_view as caches

EXAMPLES = Path(__file__).parents[2] / "examples"
TARGETS = {}


def target(*seeds):
    def register(function):
        def quietly(data):
            with (
                suppress(InvalidInput),
                warnings.catch_warnings(action="ignore", category=FileWarning),
            ):
                function(data)

        TARGETS[function.__name__] = quietly, seeds
        return function

    return register


def text(data):
    return data.decode(errors="replace")


@target(b"500m", b"1.5 GiB", b"129e6", b"0.25", b"90s", b"512 bytes", b"1/2")
def quantity(data):
    for parse in (quantities.kubernetes, quantities.ratio, life.duration, life.moment):
        with suppress(InvalidInput):
            parse(text(data))
    for resource in (*quantities.STANDARD, "fpga"):
        with suppress(InvalidInput):
            amount = quantities.parse(resource, text(data))
            assert quantities.parse(resource, quantities.write(resource, amount)) == amount


@target(b"a=b,c!=d", b"zone in (x, y),!gpu", b"n>3,m notin (a)", b"k=v:NoSchedule")
def selector(data):
    for build in (
        lambda: Workload("w", selector=text(data)),
        lambda: Workload("w", tolerations=text(data)),
        lambda: Node("n", taints=text(data)),
    ):
        with suppress(InvalidInput):
            value = build()
            assert type(value)(**value.to_dict()) == value
    selectors.selector(text(data)).matches({"a": "1"})


@target(b"a,b[001,003],c", b"r[1-2]n[09-10]x")
def hostlist(data):
    hosts = hostlists.expand(text(data))[:50]
    assert hostlists.expand(",".join(hosts)) == hosts


SLURM = b"""NodeName=a Arch=x
   CPUAlloc=1 CPUTot=8 RealMemory=100 AllocMem=5 ActiveFeatures=r Gres=gpu:a:4(S:0) GresUsed=gpu:a:1(IDX:0)
   State=MIXED+DRAIN Partitions=p
   Reason=x y=z [root@2026-01-01T00:00:00]
   Comment={"a": 1}
"""


@target(SLURM, SLURM.replace(b"\n  ", b""))
def scontrol(data):
    list(slurm_nodes.from_text("listing", text(data)))


@target(
    *(b"\0" + (EXAMPLES / name).read_bytes()[:700] for name in ("fleet.yaml", "workloads.yaml")),
    *(b"\1" + (EXAMPLES / name).read_bytes()[:300] for name in ("cluster.csv", "trace.csv")),
    b'\2{"nodes": [{"name": "a", "cpu": 1}], "workloads": [{"name": "w", "node": "a"}]}',
    b'\2{"errors": [], "nodes": [{"name": "a", "state": ["IDLE"], "cpus": {"set": true, "number": 1}}]}',
    b'\2{"kind": "List", "items": [{"kind": "Node", "metadata": {"name": "a"}, "status": {"allocatable":'
    b' {"cpu": "1"}}}, {"kind": "Pod", "metadata": {"name": "p"}, "spec": {"nodeName": "a"}}]}',
    b"\3" + SLURM,
    b"\3NodeName=DEFAULT Sockets=2 \\\n CpuSpecList=0-1\nNodeName=a[1-2] Gres=gpu:k:2,shard:8 Feature=x\n"
    b'NodeSet=s Feature=x\nPartitionName=p Nodes=s\nDownNodes=a1 State=FAIL Reason="a b"\n',
)
def file(data):
    name = ("f.yaml", "f.csv", "f.json", "f")[sum(data[:1]) % 4]
    with patch.object(disk, "read_text", lambda _, **__: text(data[1:])):
        for read in (read_fleet, read_workloads):
            with suppress(InvalidInput):
                read(name)


@target(
    b'{"name": "w", "cpu": 1, "labels": {"a": "b"}, "spread": [{"topology": "z"}], "ttl": "5m"}'
)
def body(data):
    prompts.model_and_blocks(data, 16)
    prompts.model_and_images(data)
    for kind in (Workload, Node):
        with suppress(InvalidInput):
            value = wire.from_plain(kind, wire.parse_body(data))
            assert wire.decode(wire.encode(value), kind) == value


def _requests(*parts):
    reader = RequestReader(2**16, 2**16, lambda _: None)
    for part in parts:
        if not reader.has_rejected:
            reader.feed(part)
    return [each for each in reader.ready if isinstance(each, Request)]


@target(
    b"\x09POST /a?b HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n"
    b"expect: 100-continue\r\n\r\nhiGET / HTTP/1.0\r\n\r\n",
    b"\x30PUT http://a/ HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n"
    b"1;e\r\na\r\n0\r\nt: 1\r\n\r\n",
    b"\x20GET / HTTP/1.1\r\nhost: x\r\nconnection: upgrade, x-a\r\nupgrade: h2c\r\nx-a: 1\r\n\r\n",
)
def request(data):
    """However it is cut, and whatever came in, a worker reads exactly one request, with the same body."""
    cut, data = sum(data[:1]), data[1:]
    whole = _requests(data)
    assert [(r.target, r.body) for r in _requests(data[:cut], data[cut:])] == [
        (r.target, r.body) for r in whole
    ]
    for each in whole:
        (again,) = _requests(each.head(b"worker", b"client", None) + each.body)
        assert (again.method, again.target, again.body) == (each.method, each.target, each.body)


def _reply(*parts):
    reader, out = ReplyReader(), b""
    for part in parts:
        if not (reader.is_complete or reader.error):
            reader.feed(part)
            out += reader.take(chunked=False)
    reader.closed()
    return reader, out


@target(
    b"\x10HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi",
    b"\x40HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nt: 1\r\n\r\n",
    b"\x14HTTP/1.0 404 No\r\na: b\r\n\r\nuntil closed",
)
def reply(data):
    """What a client is sent frames the same body."""
    cut, data = sum(data[:1]), data[1:]
    (whole, content), (halves, joined) = _reply(data), _reply(data[:cut], data[cut:])
    if whole.is_complete and not whole.error:
        assert (halves.status, joined) == (whole.status, content)
        is_chunked, whole.parts[:] = whole.framing != "length", [content]
        again, relayed = _reply(
            whole.head(b"", chunked=is_chunked) + whole.take(chunked=is_chunked)
        )
        assert (again.is_complete, again.status, relayed) == (True, whole.status, content)


@target(
    b'\x30data: {"choices":[{"text":"a"}]}\n\n'
    b'data: {"choices":[],"usage":{"prompt_tokens":5,"completion_tokens":1}}\n\ndata: [DONE]\n\n',
    b'\x09{"usage": {"input_tokens": 3, "input_tokens_details": {"cached_tokens": 2}}}',
    b'\x00{"stream": true, "stream_options": {"a": 1}, "kv_transfer_params": {}}',
)
def usage(data):
    """A reply loses nothing but usage, however it is cut. A request that is rewritten stays JSON."""
    cut, data = sum(data[:1]), data[1:]
    reader, relayed = ReplyUsage(), b""
    reader.removes_chunk = True
    for part, is_last in ((data[:cut], False), (data[cut:], True)):
        relayed += reader.relay(part, is_last=is_last)
    assert relayed == data or b"tokens" in data
    assert 0 <= reader.tokens().cached <= reader.tokens().prompt
    sent = Request(b"POST", b"/v1/completions", b"", {}, True, False, data)
    with suppress(*prompts.UNREADABLE):
        rewriting.rewrite(sent, "acme")
    assert sent.body == data or "kv_transfer_params" not in msgspec.json.decode(
        sent.body, type=dict[str, msgspec.Raw]
    )


@target(b"2\r\nhi\r\n|3\r\nabc\r\n|8\r\n|3\r\nabc\r\n|\r\n|1\r\na\r\n1|1\r\nb\r\n|0\r\n\r\n")
def chunks(data):
    """A read that is passed on as one chunk is what the parser would have made of it."""
    head = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
    reader = ReplyReader()
    for part in (head, *data.split(b"|")):
        if reader.is_complete or reader.error:
            return
        would_pass = reader.is_between_chunks and is_one_chunk(part)
        reader.feed(part)
        framed = reader.take(chunked=True)
        assert not would_pass or (framed == part and reader.is_between_chunks)


@target(b'{"model": "a", "n": 1}', b'{"tools":[{"a":1,"model":"b"}],"model":"a","stream":true}')
def model(data):
    with suppress(*prompts.UNREADABLE):
        quick = prompts.model_at_either_end(data)
        assert not quick or ("model", quick) in json.loads(data, object_pairs_hook=list)


@target(
    msgspec.msgpack.encode([1.5, [caches.stored([1, 2], range(32)), caches.removed([2])], 0]),
    msgspec.msgpack.encode([1.5, [caches.stored([3], range(16, 32), 9), caches.removed([9])]]),
    msgspec.msgpack.encode([1, [["BlockStored", [b"a"], None, [1], 1, 0, "GPU", "l", [["l"]], 0]]]),
)
def cache_events(data):
    """Whatever a batch has, it counts as one, and leaves the router with just the blocks' keys."""
    for dialect in (vllm.DIALECT, sglang.DIALECT):
        own = caches.Followed(dialect)
        own.view.sent(caches.prompt(range(64)), 0, 0)
        for number in range(2):
            own.view.receive(number, data)
            assert own.view.next == number + 1
            assert own.router.worker("w").indexed_blocks == len(set(own.view._tree.keys()))


@target(
    b'vllm:num_requests_running{engine="0"} 1e2\nvllm:kv_cache_usage_perc 0.5\n',
    b"llamacpp:requests_processing 1\nllamacpp:tokens_predicted_total 5\n",
)
def gauges(data):
    with suppress(ValueError):
        assert loads.read_page(data)[1].running >= 0


@target(b'{"0":{"endpoint":"tcp://*:1"}}', b'{"kv_events":{"endpoint_port_base":1,"dp_size":1}}')
def event_ports(data):
    for dialect in (vllm.DIALECT, sglang.DIALECT):
        with suppress(NoEvents, msgspec.DecodeError, UnicodeError, RecursionError):
            assert isinstance(dialect.events.ports(data).live, int)


@target(b'{"prompt":[1],"n":1,"kv_transfer_params":{"remote_block_ids":[[1]]}}')
def handoff(data):
    try:
        fields = json_fields.read(data)
    except prompts.UNREADABLE:
        return
    vllm.can_hand_off(fields)
    assert json_fields.text(json_fields.read(vllm.prefill_body(fields)), "max_tokens") == b"1"
    with suppress(*prompts.UNREADABLE):
        body = vllm.decode_body(fields, data)
        assert body is None or json_fields.inner(json_fields.read(body), "kv_transfer_params")

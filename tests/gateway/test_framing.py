"""However the bytes are cut up, the same requests and replies come out."""

from contextlib import suppress

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.gateway.http.replies import ReplyReader
from moorage.gateway.http.requests import Request, RequestReader
from tests.gateway.rig import END, chunk, reply, request

BODIES = st.lists(st.binary(min_size=1, max_size=12) | st.just(b"\r\n0\r\n\r\n"), max_size=3)
LINES = st.lists(
    st.tuples(
        st.sampled_from([b"x-a", b"X-B", b"cookie"]), st.sampled_from([b"", b"a, b", b"\xe9:1"])
    ),
    max_size=3,
)


def written(lines):
    return b"".join(b"%b: %b\r\n" % each for each in lines)


def framed(how, parts):
    if how == "chunks":
        return b"Transfer-Encoding: chunked\r\n\r\n" + b"".join(map(chunk, parts)) + END
    body = b"".join(parts)
    return (
        b"Content-Length: %d\r\n\r\n%b" % (len(body), body) if how == "length" else b"\r\n" + body
    )


def cuts(data):
    yield [data[at : at + 1] for at in range(len(data))]
    for at in range(len(data)):
        yield [part for part in (data[:at], data[at:]) if part]


def parsed(role, data):
    """By h11: the first line, the end-to-end headers, and the body, or None if it has no end."""
    parser, body = h11.Connection(role), b""
    if role is h11.CLIENT:
        parser.send(h11.Request(method="GET", target="/", headers=[("host", "x")]))
    parser.receive_data(data)
    head = parser.next_event()
    while isinstance(event := parser.next_event(), h11.Data):
        body += event.data
    assert not (isinstance(event, h11.EndOfMessage) and parser.trailing_data[0])
    lines = [each for each in head.headers.raw_items() if each[0] in (b"x-a", b"X-B", b"cookie")]
    first = head.target if role is h11.SERVER else head.status_code
    return first, lines, body if isinstance(event, h11.EndOfMessage) else None


def read_requests(parts, max_header=1_000, max_body=1_000):
    reader = RequestReader(max_header, max_body, lambda _: None)
    for part in parts:
        if not reader.has_rejected:
            reader.feed(part)
    return list(reader.ready)


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(LINES, st.booleans(), st.sampled_from(["length", "chunks"]), BODIES),
        min_size=1,
        max_size=2,
    )
)
def test_pipelined_requests_cut_at_every_byte(messages):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: A\r\n"
    data = b"".join(
        b"POST /p?q HTTP/1.1\r\nHost: x\r\n" + written(lines) + offer * upgrade + framed(how, parts)
        for lines, upgrade, how, parts in messages
    )
    for parts in cuts(data):
        sent = [each.head(b"worker", b"peer", None) + each.body for each in read_requests(parts)]
        assert [parsed(h11.SERVER, each) for each in sent] == [
            (b"/p?q", lines, b"".join(body)) for lines, _, _, body in messages
        ]
        assert not any(b"h2c" in each or b"HTTP2" in each for each in sent)


def relayed(parts, close):
    reader, out = ReplyReader(), b""
    for part in [*parts, None] if close else parts:
        reader.closed() if part is None else reader.feed(part)
        if reader.status:
            chunked = reader.framing != "length"
            out = (out or reader.head(b"", chunked=chunked)) + reader.take(chunked=chunked)
        if reader.is_complete or reader.error:
            break
    return out


@settings(max_examples=60)
@given(
    st.booleans(), LINES, st.sampled_from(["length", "chunks", "closing"]), BODIES, st.booleans()
)
def test_replies_cut_at_every_byte(hints, lines, how, parts, surplus):
    data = b"HTTP/1.1 103 Hints\r\nx-a: 1\r\n\r\n" * hints + b"HTTP/1.1 201 Made\r\n"
    data += written(lines) + framed(how, parts)
    for pieces in cuts(data + reply(b"another") * (surplus and how != "closing")):
        assert parsed(h11.CLIENT, relayed(pieces, close=True)) == (201, lines, b"".join(parts))
    for end in range(1, len(data) * (how != "closing")):
        out = relayed([data[:end]], close=True)
        assert not out or parsed(h11.CLIENT, out)[2] is None, "a cut reply must never look whole"


@settings(max_examples=500)
@given(
    st.integers(0, 200),
    st.integers(0, 3),
    st.binary(max_size=3),
    st.sampled_from(["length", "chunks"]),
)
def test_whatever_is_sent_on_of_a_damaged_request_is_one_request(at, removed, added, how):
    data = b"POST /p HTTP/1.1\r\nHost: x\r\nx-a: 1\r\n" + framed(how, [request(target="/hidden")])
    at %= len(data)
    for each in read_requests([data[:at] + added + data[at + removed :]]):
        if isinstance(each, Request):
            with suppress(h11.RemoteProtocolError):  # it is stricter about the bytes of a target
                assert (
                    parsed(h11.SERVER, each.head(b"worker", b"peer", None) + each.body)[2]
                    == each.body
                )


CHUNKED = "transfer-encoding: chunked\r\n"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01\x02\x00", 400),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\nhost: x\n\n", 400),
        (b"GET / HTTP/2.0\r\nhost: x\r\n\r\n", 505),
        (request(lines="host: y\r\n"), 400),
        (request(lines="x: a\r\n b\r\n"), 400),
        (request(lines="x : a\r\n"), 400),
        (request("CONNECT", "example.test:443"), 400),
        (request("POST", lines=CHUNKED, body=END), 400),
        (request("POST", lines="content-length: 5\r\n" + CHUNKED) + END, 400),
        (request("POST", lines="content-length: 1\r\n", body=b"ab"), 400),
        (request("POST", lines="content-length: -1\r\n"), 400),
        (request("POST", lines="transfer-encoding: gzip, chunked\r\n") + END, 400),
        (request("POST", lines=CHUNKED) + b"zz\r\n", 400),
        (request("POST", lines="expect: more\r\n"), 417),
        (request("POST", lines="content-length: 201\r\n"), 413),
        (request("POST", lines=CHUNKED) + chunk(b"a" * 101) * 2, 413),
        (request(lines="x: y\r\n" * 40), 431),
        (b"GET /" + b"a" * 300, 431),
    ],
)
def test_a_bad_request_is_refused_however_it_is_cut(data, status):
    for parts in cuts(data):
        assert [each.status for each in read_requests(parts, 200, 200)] == [status], parts


def test_endless_trailers_are_refused_and_so_are_a_workers_endless_headers():
    parts = [request("POST", lines=CHUNKED) + b"0\r\n", *[b"x: y\r\n"] * 999]
    assert [each.status for each in read_requests(parts)] == [431]
    reader = ReplyReader()
    for _ in range(9_999):
        reader.feed(b"HTTP/1.1 103 Hints\r\n\r\n")
    assert "bytes of headers" in reader.error

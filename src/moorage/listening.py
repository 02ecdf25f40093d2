"""The socket that a program listens on, and its TLS files."""

import socket
import ssl

from moorage.model import fields
from moorage.model.errors import InvalidInput, Unavailable
from moorage.model.fields import quote


def host_and_port(value: object) -> tuple[str, int]:
    host, colon, port = fields.name(value).rpartition(":")
    if not (colon and host):
        raise InvalidInput(f"expected HOST:PORT, such as 127.0.0.1:7447, not {quote(value)}")
    return host.strip("[]"), fields.whole(port, 0, 65_535)


def url_of(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=4_096)
    except (OSError, UnicodeError) as error:
        raise Unavailable(
            f"cannot listen on {host}:{port}: {error}; choose another --listen"
        ) from None


def serving_tls(cert: str | None, key: str | None) -> ssl.SSLContext | None:
    if cert is None or key is None:
        if cert != key:
            raise InvalidInput("TLS needs both a certificate and its key; give the two")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key)
    except OSError as error:
        raise InvalidInput(
            f"the TLS files {cert} and {key} cannot be used: {error}; give matching PEM files"
        ) from None
    return context


def trusting(ca: str | None) -> ssl.SSLContext:
    """For a client that trusts the PEM file `ca`, or else the system's roots."""
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InvalidInput(f"the TLS file {ca} cannot be used: {error}; give a PEM file") from None

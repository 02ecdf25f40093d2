"""Where a server leaves its first token, so that the same user's clients find it.

Each is kept under the address of its server, and is never sent to another machine.
"""

import ipaddress
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs

from moorage.formats import disk
from moorage.model.errors import InvalidInput


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _paths(url: str) -> list[Path]:
    """The token for this very address, then for a local one the last that was made here."""
    parts, folder = urlsplit(url), platformdirs.user_config_path("moorage") / "tokens"
    host = parts.hostname or ""
    if is_loopback(host) or host in ("0.0.0.0", "::"):
        return [folder / f"local-{parts.port}", folder / "local"]
    return [folder / f"{host}-{parts.port}"]


def save(url: str, secret: str, *, required: bool) -> str | None:
    """The file that has it. A secret that its owner gave us is not lost if there can be none."""
    paths = _paths(url)
    try:
        paths[0].parent.mkdir(0o700, parents=True, exist_ok=True)
        for path in paths:
            disk.write_whole(path, f"{secret}\n".encode(), private=True)
    except (OSError, InvalidInput) as error:
        if required:
            raise InvalidInput(f"cannot save the first token: {error}; set MOORAGE_TOKEN") from None
        return None
    return str(paths[0])


def find(url: str) -> str | None:
    for path in _paths(url):
        try:
            return path.read_text().strip()
        except OSError:
            continue
    return None

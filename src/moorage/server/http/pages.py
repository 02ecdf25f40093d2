"""The dashboard's files. They hold nothing of the fleet, so they need no token."""

from pathlib import Path

from moorage.server.http.asgi import HttpResponse

FOLDER = Path(__file__).parents[1] / "dashboard"

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Trusted Types with no policy: the browser refuses to parse any text as markup.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def responses() -> dict[str, HttpResponse]:
    return {
        "/" if file.suffix == ".html" else f"/dashboard/{file.name}": HttpResponse(
            200, file.read_bytes(), f"{_TYPES[file.suffix]}; charset=utf-8", _HEADERS
        )
        for file in FOLDER.iterdir()
        if file.suffix in _TYPES
    }

"""Reads kubeconfig files, and merges them as kubectl does.

Every field of the context in use, its cluster and its user is declared here, and any other is refused
by name. No error quotes a value that could be a secret.
"""

import base64
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import yaml
from msgspec import Struct, field

from moorage.formats.kubernetes.objects import convert
from moorage.model.errors import InvalidInput

T = TypeVar("T")

IN_CLUSTER = "in-cluster"
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class Section(Struct, rename="kebab", forbid_unknown_fields=True, kw_only=True):
    """A part of a kubeconfig. Its paths are relative to the file that holds it."""


class _Extensible(Section, kw_only=True):
    extensions: list[dict[str, Any]] = []  # for other programs, and for exec plugins


class ClusterConfig(_Extensible):
    server: str
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False

    def __post_init__(self) -> None:
        if not self.server.startswith(("https://", "http://")):
            raise ValueError("server must begin with https://")
        has_authority = self.certificate_authority or self.certificate_authority_data
        if self.insecure_skip_tls_verify and has_authority:
            raise ValueError("give insecure-skip-tls-verify or certificate-authority, not both")


class Variable(Section):
    name: str
    value: str = ""


class Exec(Section, rename="camel"):
    command: str
    api_version: str
    args: list[str] = []
    env: list[Variable] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = "IfAvailable"


class AuthProvider(Section):
    name: str
    config: dict[str, Any] = {}


class User(_Extensible):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    exec: Exec | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}

    def __post_init__(self) -> None:
        if (self.token or self.token_file) and (self.username or self.password):
            raise ValueError("give a token, or username and password, not both")
        if self.exec and self.auth_provider:
            raise ValueError("give exec or auth-provider, not both")
        if (self.as_uid or self.as_groups or self.as_user_extra) and not self.as_user:
            raise ValueError("as-uid, as-groups and as-user-extra need a user's name in as")


class _Context(_Extensible):
    cluster: str
    user: str = ""
    namespace: str = ""


class _File(_Extensible):
    api_version: str = field(default="", name="apiVersion")
    kind: str = ""
    preferences: dict[str, Any] = {}  # how kubectl prints
    current_context: str = ""
    clusters: list[dict[str, Any]] = []
    contexts: list[dict[str, Any]] = []
    users: list[dict[str, Any]] = []


class Context(NamedTuple):
    """A context with its cluster and user. The cluster's authority is held as data, not as a path."""

    name: str
    namespace: str
    cluster: ClusterConfig
    user: User
    user_folder: Path  # what the user's paths are relative to
    files: tuple[Path, ...]  # none for a pod's own account


def default_source() -> str:
    is_in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    return os.environ.get("KUBECONFIG") or (IN_CLUSTER if is_in_a_pod else "~/.kube/config")


def current_context(source: str) -> Context:
    """`source` is "in-cluster", or paths as in KUBECONFIG."""
    if source == IN_CLUSTER:
        return _in_cluster()
    paths = (Path(os.path.expanduser(path)) for path in source.split(os.pathsep) if path)
    return named_context(tuple(path.absolute() for path in paths), "")


def named_context(paths: tuple[Path, ...], name: str) -> Context:
    """The first file to set `current-context`, or to define a name, wins. Missing files are skipped."""
    files = {path: _read(path) for path in paths if os.path.exists(path)}
    if not files:
        raise InvalidInput("there is no such file")
    name = name or next(filter(None, (file.current_context for file in files.values())), "")
    if not name:
        raise InvalidInput("no current-context is set; run kubectl config use-context")
    context, _ = _entry(files, "context", name, _Context)
    cluster, folder = _entry(files, "cluster", context.cluster, ClusterConfig)
    cluster = _with_authority_data(cluster, folder)
    user, folder = _entry(files, "user", context.user, User) if context.user else (User(), folder)
    return Context(name, context.namespace or "default", cluster, user, folder, paths)


def content(name: str, path: str, data: str, folder: Path) -> bytes:
    """Of the pair of fields `name` and `name-data`, of which the second wins."""
    try:
        if data or not path:
            return base64.b64decode(data)
        return (folder / path).read_bytes()
    except OSError as error:
        raise InvalidInput(f"{name}: cannot read {error.filename}: {error.strerror}") from None
    except ValueError:
        raise InvalidInput(f"{name}-data is not base64") from None


def section(plain: object, kind: type[T], place: str) -> T:
    try:
        return convert(plain, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{place}: {error}") from None


def _read(path: Path) -> _File:
    try:
        plain = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise InvalidInput(f"{place}: not a valid kubeconfig") from None
    return section(plain or {}, _File, f"{path}: not a valid kubeconfig")


def _entry(files: dict[Path, _File], noun: str, name: str, kind: type[T]) -> tuple[T, Path]:
    """The cluster, context or user of that name, and the folder of its file."""
    for path, file in files.items():
        place = f"{path}, {noun} {name!r}"
        match [entry for entry in getattr(file, f"{noun}s") if entry.get("name") == name]:
            case [entry]:
                if misplaced := entry.keys() - {"name", noun}:
                    raise InvalidInput(f"{place}: {min(map(str, misplaced))} belongs under {noun}")
                return section(entry.get(noun, {}), kind, place), path.parent
            case [_, _, *_]:
                raise InvalidInput(f"{place}: is defined twice")
    raise InvalidInput(f"the {noun} {name!r} is not defined")


def _with_authority_data(cluster: ClusterConfig, folder: Path) -> ClusterConfig:
    path, data = cluster.certificate_authority, cluster.certificate_authority_data
    authority = content("certificate-authority", path, data, folder)
    if (path or data) and not authority:
        raise InvalidInput("certificate-authority is empty")
    data = base64.b64encode(authority).decode()
    return msgspec.structs.replace(
        cluster, certificate_authority="", certificate_authority_data=data
    )


def _in_cluster() -> Context:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not host or not port:
        raise InvalidInput("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not set")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    cluster = _with_authority_data(
        ClusterConfig(server, certificate_authority="ca.crt"), SERVICE_ACCOUNT
    )
    namespace = content("namespace", "namespace", "", SERVICE_ACCOUNT).decode().strip()
    return Context(IN_CLUSTER, namespace, cluster, User(token_file="token"), SERVICE_ACCOUNT, ())

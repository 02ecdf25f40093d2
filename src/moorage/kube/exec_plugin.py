"""Runs a kubeconfig's `exec` plugin, by the protocol of client.authentication.k8s.io."""

import asyncio
import os
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from moorage.kube.kubeconfig import ClusterConfig, Exec
from moorage.model.errors import InvalidInput

PLUGIN_SECONDS = 120  # it may wait for a person to sign in

_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class Status(Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None  # PEM, not base64
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _ExecCredential(Struct, rename="camel"):
    api_version: str
    status: Status


async def run(plugin: Exec, cluster: ClusterConfig, folder: Path) -> Status:
    """The plugin's stderr is ours, as with kubectl. Its stdout is secret, and is never quoted."""
    try:
        return _status(plugin, await _output(plugin, cluster, folder))
    except InvalidInput as error:
        raise InvalidInput(f"the exec plugin {plugin.command} {error}") from None


async def _output(plugin: Exec, cluster: ClusterConfig, folder: Path) -> bytes:
    is_interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not is_interactive:
        raise InvalidInput("has interactiveMode Always, and there is no terminal")
    variables = os.environ | {variable.name: variable.value for variable in plugin.env}
    variables["KUBERNETES_EXEC_INFO"] = _exec_info(plugin, cluster, is_interactive)
    try:
        process = await asyncio.create_subprocess_exec(
            str(folder / plugin.command) if os.sep in plugin.command else plugin.command,
            *plugin.args,
            env=variables,
            stdin=None if is_interactive else DEVNULL,
            stdout=PIPE,
        )
    except OSError as error:
        raise InvalidInput(f"cannot run: {error.strerror}. {plugin.install_hint}".strip()) from None
    try:
        async with asyncio.timeout(PLUGIN_SECONDS):
            output, _ = await process.communicate()
    except TimeoutError:
        raise InvalidInput(f"did not end in {PLUGIN_SECONDS} s") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError, TimeoutError):  # a child of its own may hold the pipe
                process.kill()
                await asyncio.wait_for(process.wait(), 1)
    if process.returncode:
        raise InvalidInput(f"exited with status {process.returncode}")
    return output


def _exec_info(plugin: Exec, cluster: ClusterConfig, is_interactive: bool) -> str:
    spec: dict[str, object] = {"interactive": is_interactive}
    if plugin.provide_cluster_info:
        told = msgspec.to_builtins(cluster)
        extensions = {entry.get("name"): entry.get("extension") for entry in told.pop("extensions")}
        told["config"] = extensions.get(_CLUSTER_EXTENSION)
        spec["cluster"] = {name: value for name, value in told.items() if value}
    request = {"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec}
    return msgspec.json.encode(request).decode()


def _status(plugin: Exec, output: bytes) -> Status:
    try:
        answer = msgspec.json.decode(output, type=_ExecCredential)
    except ValueError as error:
        raise InvalidInput(f"printed no ExecCredential: {error}") from None
    if answer.api_version != plugin.api_version:
        raise InvalidInput(f"answered in {answer.api_version}, not in {plugin.api_version}")
    if not answer.status.token and not answer.status.client_certificate_data:
        raise InvalidInput("gave neither a token nor a certificate")
    return answer.status

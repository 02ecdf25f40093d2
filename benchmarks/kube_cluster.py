"""What the Kubernetes benchmarks share: a new etcd and API server, and a scheduler to run on them."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager
from itertools import groupby
from pathlib import Path

import psutil

from moorage.formats.kubernetes import objects
from moorage.kube.api import Api, Refused
from moorage.kube.informer import Informer

SCRIPT = Path(__file__).parents[1] / ".ci" / "kube.sh"
LOGS = Path(tempfile.gettempdir(), "moorage-kube-benchmarks")
PODS = "/api/v1/namespaces/default/pods"
NAMESPACED = {"Pod", "PersistentVolumeClaim", "ResourceClaim", "PodGroup"}
STALL_SECONDS = 90


class PodSpec(objects.Object):
    node_name: str = ""


class Pod(objects.Resource):
    """No more than the benchmarks read, since they share the cores with the scheduler."""

    spec: PodSpec


def path_of(item):
    version, kind = item["apiVersion"], item["kind"]
    root = "/apis" if "/" in version else "/api"
    within = "/namespaces/default" if kind in NAMESPACED else ""
    return f"{root}/{version}{within}/{kind.lower()}{'es' if kind.endswith('s') else 's'}"


def is_deletion(old, new):
    """Whether this change is the first sign that a pod was deleted or evicted."""
    was_live = old is not None and not old.metadata.deletion_timestamp
    return was_live and (new is None or bool(new.metadata.deletion_timestamp))


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


@contextmanager
def ours(folder, arguments):
    command = [sys.executable, "-m", "moorage", "kube", "schedule", *arguments]
    command += ["--name", "default-scheduler", "--kubeconfig", f"{folder}/kubeconfig"]
    with Path(folder, "scheduler.log").open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def theirs(folder, settings):
    starter = subprocess.Popen([SCRIPT, "start-scheduler", folder], env=os.environ | settings)
    file = Path(folder, "scheduler.pid")
    while not (file.exists() and file.read_text()):
        if starter.poll():
            raise RuntimeError("kube-scheduler did not start")
        time.sleep(0.01)
    try:
        yield psutil.Process(int(file.read_text().split()[0]))
    finally:
        starter.wait()


class Cluster:
    def __init__(self, folder, api, tasks):
        self.folder, self.api, self._group = folder, api, tasks
        self.scheduler = None
        self._tasks = set()

    def start(self, call):
        """In the background. If it fails, so does the benchmark."""
        task = self._group.create_task(call)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def cancel_tasks(self):
        for task in self._tasks:
            task.cancel()

    async def create(self, items):
        """One kind after another, in the order given."""

        async def create(path, bodies):
            for body in bodies:
                await self.api.call("POST", path, body)

        for path, bodies in groupby(items, path_of):
            await asyncio.gather(*(create(path, bodies) for _ in range(16)))

    async def watch(self, path, kind, changed):
        """Returns the informer and its task, once `changed` has been told of what is there."""
        informer = Informer(path, kind, changed)
        task = self.start(informer.follow(self.api))
        await self.wait_until(informer.is_current.is_set, f"a watch of {path}")
        return informer, task

    async def end_pod(self, name):
        """As a kubelet does once the containers have stopped."""
        try:
            await self.api.call("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})
        except Refused as error:
            if error.status != 404:
                raise

    async def start_controllers(self):
        await asyncio.to_thread(_script, "start-controllers", self.folder)

    @contextmanager
    def running(self, scheduler, setting):
        with scheduler(self.folder, setting) as self.scheduler:
            print(f"the scheduler's pid is {self.scheduler.pid}", file=sys.stderr)
            yield self.scheduler

    async def wait_until(self, is_done, what, progress=lambda: None):
        """Fails if the scheduler dies, or if `progress` gives the same for `STALL_SECONDS`."""
        last, since = progress(), time.monotonic()
        while not is_done():
            process = self.scheduler
            if process and (not process.is_running() or process.status() == psutil.STATUS_ZOMBIE):
                raise RuntimeError(f"the scheduler died during the wait for {what}")
            if (now := progress()) != last:
                last, since = now, time.monotonic()
            elif time.monotonic() > since + STALL_SECONDS:
                at = "" if last is None else f", at {last}"
                raise TimeoutError(f"the wait for {what} stalled for {STALL_SECONDS} s{at}")
            await asyncio.sleep(0.1)


@asynccontextmanager
async def new_cluster(name):
    """The scheduler's log is kept under `name`, whatever happens."""
    with tempfile.TemporaryDirectory() as folder:
        _script("start", folder)
        try:
            async with Api(f"{folder}/kubeconfig") as api, asyncio.TaskGroup() as tasks:
                cluster = Cluster(folder, api, tasks)
                yield cluster
                cluster.cancel_tasks()
        finally:
            _script("stop", folder)
            if (log := Path(folder, "scheduler.log")).exists():
                LOGS.mkdir(exist_ok=True)
                print(f"its log is {shutil.copy(log, LOGS / f'{name}.log')}", file=sys.stderr)


def _script(verb, folder):
    subprocess.run([SCRIPT, verb, folder], check=True, stdout=subprocess.DEVNULL)

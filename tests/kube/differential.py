"""Moorage against the real kube-scheduler, on generated clusters.

    python -m tests.kube.differential --seeds 0:500        # ten pods for each seed

Many small clusters share one API server, and each gets one pod in a round:
1. The pod is created behind a scheduling gate, with a twin for kube-scheduler. The controllers settle.
2. kube-scheduler names every node that it would accept for the twin, and writes nothing (`oracle.py`).
3. Offline, `moorage place` must choose one of those nodes, and `moorage explain` must name just those.
4. The gate is lifted. The live scheduler must bind the pod to one of them, with fitting volumes and
   devices, or refuse it if there is none. A bound pod stays, as part of the next round's state.

Three differences that docs/kubernetes.md explains are counted apart: see `Case.check_offline`.
"""

import argparse
import io
import json
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import typer

from moorage.cli import build_app
from moorage.cli.file_warnings import plain_warnings
from moorage.model.errors import MoorageError
from tests.kube import oracle, stand_ins
from tests.kube.cluster import address
from tests.kube.full_cluster import FullCluster
from tests.kube.generated import audit, rules
from tests.kube.generated.draft import PodDraft
from tests.kube.generated.small_cluster import KINDS_OF_RULE, SmallCluster
from tests.kube.generated.watched import Objects, is_selected, key_of, watched
from tests.kube.objects import HOST, item

PATIENCE = 60  # seconds without progress, from a controller or kube-scheduler
PATIENCE_WITH_MOORAGE = 15  # spent only on a disagreement
STRATEGIES = "binpack", "spread", "tight", "least-loaded"
NO_VOLUMES = "didn't find available persistent volumes to bind"
GATES = [{"name": "example.com/wait"}]


@dataclass
class Case:
    """One pod, and what each scheduler made of it."""

    small: SmallCluster
    objects: Objects
    draft: PodDraft
    written: list = field(default_factory=list)  # as stored, for the watches to catch up with
    deleted: list = field(default_factory=list)
    before: Objects = None  # the state that both schedulers were asked in
    accepted: set = None  # by kube-scheduler; None if it failed
    kube_said: str = ""
    placed: dict | str = None  # what the offline commands printed, or their error
    explained: dict | str = None
    provisioned: set = field(default_factory=set)
    faults: list = field(default_factory=list)
    explained_by: set = field(default_factory=set)

    @property
    def pod(self):
        return self.objects["Pod", self.draft.name]

    @property
    def twin(self):
        return self.objects["Pod", f"{self.draft.name}-twin"]

    def unsettled(self):
        unseen = [key_of(stored) for stored in self.written if not self.objects.has_seen(stored)]
        return unseen + [k for k in self.deleted if k in self.objects] + [*self.objects.unsettled()]

    def listing(self):
        """As kubectl would have saved it, with no gate and no twin."""
        pod = self.before["Pod", self.draft.name]
        ungated = pod | {
            "spec": {key: value for key, value in pod["spec"].items() if key != "schedulingGates"},
            "status": pod["status"] | {"conditions": []},
        }
        items = self.before | {key_of(pod): ungated}
        del items["Pod", f"{self.draft.name}-twin"]
        return {"apiVersion": "v1", "kind": "List", "items": [items[key] for key in sorted(items)]}

    def check(self, who, node, said):
        wanted = self.accepted - (self.cordoned() if who == "offline" else set())
        if node not in wanted if node else wanted:
            self.faults.append(f"{who}: {node or f'refused: {said}'}")

    def cordoned(self):
        return {
            name for name in self.accepted if self.before["Node", name]["spec"].get("unschedulable")
        }

    def check_offline(self):
        answers = [] if isinstance(self.explained, str) else self.explained["explanations"]
        verdicts = answers[0]["verdicts"] if answers else {}
        fitting = {node for node in verdicts if verdicts[node] == "fits"}
        for name in fitting - self.accepted:
            pod, node = self.before["Pod", self.draft.name], self.before["Node", name]
            if NO_VOLUMES in self.kube_said and audit.has_rival_claims(self.before, pod, node):
                self.accepted.add(name)  # the audit then judges the volumes that it is given
                self.explained_by.add("another arrangement of volumes")
        for name in self.accepted - fitting:
            if verdicts.get(name) == "insufficient_gpu" and audit.lacks_gpus(self.before, name):
                self.accepted.remove(name)
                self.explained_by.add("a pod bound beyond its device plugin's GPUs")
        if self.cordoned():
            self.explained_by.add("a listing's cordon")
        if fitting != self.accepted - self.cordoned():
            self.faults.append(f"explain: {verdicts or self.explained}")
        if isinstance(self.placed, str):
            self.check("offline", None, self.placed)
        elif self.placed["placements"]:
            self.check("offline", self.placed["placements"][0]["node"], None)
        else:
            self.check("offline", None, self.placed["unplaced"][0]["message"])


def _refusal(pod):
    """Its condition, once a scheduler has tried it."""
    conditions = pod["status"].get("conditions", ())
    return next(
        (c for c in conditions if c.get("reason", "SchedulingGated") != "SchedulingGated"), None
    )


def _wait(cases, is_done, patience):
    """Returns those that are not done after `patience` seconds in which no other got done."""
    end = time.monotonic() + patience
    while (left := [case for case in cases if not is_done(case)]) and time.monotonic() < end:
        if len(left) < len(cases):
            cases, end = left, time.monotonic() + patience
        time.sleep(0.03)
    return left


@cache
def _command():
    return typer.main.get_command(build_app())


def _moorage(*arguments):
    """What the command prints as JSON, or its error as text."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            with plain_warnings():
                _command().main([*map(str, arguments), "--json"], standalone_mode=False)
        except MoorageError as error:
            return f"{error} {err.getvalue()}".strip()
    return json.loads(out.getvalue())


class Tally:
    def __init__(self):
        self.pods, self.features, self.reasons = Counter(), Counter(), Counter()
        self.disagreements, self.explained = [], Counter()

    def add(self, case):
        if case.accepted is None:
            self.pods["skipped"] += 1
            self.reasons[f"an error: {case.kube_said[-60:]}", False] += 1
            return
        is_placed = bool(case.accepted)
        self.explained.update(case.explained_by)
        self.pods["placed" if is_placed else "refused"] += 1
        self.features.update((feature, is_placed) for feature in case.draft.features)
        causes = case.kube_said.partition("available: ")[2].partition(". ")[0].rstrip(".")
        causes = re.sub(r" c\d+-\S+|request \S+ ", "", causes)
        reasons = {re.sub(r"^\d+ (node\(s\) )?", "", cause) for cause in causes.split(", ")}
        # Other small clusters' nodes fail the node selector of every pod.
        self.reasons.update((r, is_placed) for r in reasons if "Pod's node affinity" not in r and r)

    def __str__(self):
        lines = []
        tables = {"pods with": self.features, "kube-scheduler ruled out a node by": self.reasons}
        for title, counts in tables.items():
            lines.append(f"\n placed refused  {title}")
            for name in sorted({name for name, _ in counts}):
                lines.append(f"{counts[name, True]:7}{counts[name, False]:8}  {name}")
        pods = self.pods
        lines.append(
            f"\n{pods.total():,} pods: {pods['placed']:,} placed, {pods['refused']:,} refused, "
            f"{pods['skipped']:,} skipped for an error of kube-scheduler's; "
            f"{len(self.disagreements):,} disagreements"
        )
        lines += (f"{count:,} differed by {why}" for why, count in self.explained.items())
        return "\n".join(lines)


class Comparison:
    """Moorage's scheduler must be running on `cluster`. Listings are saved in `folder`."""

    def __init__(self, cluster, folder, tally):
        self._cluster, self._folder, self._tally = cluster, folder, tally

    def run(self, seeds, rounds, kinds=KINDS_OF_RULE):
        smalls = [SmallCluster(seed, kinds) for seed in seeds]
        with watched(self._cluster) as objects, ThreadPoolExecutor(6) as self._threads:
            for index in range(rounds):
                cases = []
                for small in smalls:
                    new = [] if index else list(small.objects())
                    cases.append(Case(small, objects[small.name], small.next_pod(f"pod-{index}")))
                    cases[-1].draft.needs[:0] = new
                self._play(cases)
                # After a disagreement a cluster's state may be one that no scheduler should make.
                smalls = [case.small for case in cases if not case.faults]

    def _each(self, act, cases):
        list(self._threads.map(act, cases))

    def _play(self, cases):
        self._each(self._create, cases)
        self._settle(cases)
        self._ask_kube_scheduler_and_offline(cases)
        judged = [case for case in cases if case.accepted is not None]
        for case in judged:
            case.check_offline()
        self._ask_live(judged)
        self._each(self._tidy, cases)
        self._settle([case for case in cases if not case.faults])
        self._audit([case for case in judged if not case.faults])
        for case in cases:
            self._tally.add(case)
            if case.faults:
                self._report(case)

    def _settle(self, cases):
        left = _wait(cases, lambda case: not case.unsettled(), PATIENCE)
        assert not left, {case.small.name: case.unsettled() for case in left}

    def _create(self, case):
        draft = case.draft
        self._disturb(case)
        specs = {
            draft.name: {"schedulerName": "moorage", "schedulingGates": GATES},
            f"{draft.name}-twin": {"schedulerName": oracle.NAMES[case.small.scope.has_shares]},
        }
        pods = [
            item("v1", "Pod", name, draft.namespace, draft.labels, spec=draft.spec | spec)
            for name, spec in specs.items()
        ]
        for new in draft.needs + pods:
            if meant_for := new.get("spec", {}).get("claimRef"):
                # Its claim came just before. With no uid, the controller may wait for its next pass.
                meant_for["uid"] = case.written[-1]["metadata"]["uid"]
            case.written.append(self._cluster.add(new))

    def _disturb(self, case):
        """Now and then a pod goes, lingers or ends, or a node's cordon changes."""
        cluster, dice = self._cluster, random.Random(f"{case.small.seed} {case.draft.name}")
        pods = [pod for pod in case.objects.of_kind("Pod") if pod["status"]["phase"] == "Pending"]
        if pods and dice.random() < 0.3:
            pod = dice.choice(sorted(pods, key=key_of))
            match dice.choice(["goes", "goes", "lingers", "ends"]):
                case "lingers" if "deletionTimestamp" not in pod["metadata"]:
                    case.written.append(
                        cluster.call("DELETE", address(pod), gracePeriodSeconds=3_600)
                    )
                # The controller would reserve a shared claim for an ended pod and free it, for ever.
                case "ends" if "resourceClaimName" not in str(pod["spec"]):
                    case.written.append(
                        cluster.patch(pod, {"status": {"phase": "Succeeded"}}, "status")
                    )
                case _:
                    self._delete(case, pod)
        if (nodes := case.objects.of_kind("Node")) and dice.random() < 0.04:
            node = dice.choice(sorted(nodes, key=key_of))
            spec = rules.cordoned(node["spec"], not node["spec"].get("unschedulable"))
            case.written.append(cluster.patch(node, {"spec": spec}))

    def _delete(self, case, pod):
        case.deleted.append(key_of(pod))
        return self._cluster.call("DELETE", address(pod), gracePeriodSeconds=0)

    def _ask_kube_scheduler_and_offline(self, cases):
        for case in cases:
            case.before, case.written = Objects(case.objects), []
        with oracle.asking(self._cluster) as accepted:
            for case in cases:  # meanwhile, for speed
                self._ask_offline(case)
            left = _wait(cases, lambda case: _refusal(case.twin), PATIENCE)
        assert not left, f"kube-scheduler said nothing of {[case.twin for case in left[:1]]}"
        for case in cases:
            condition = _refusal(case.twin)
            case.kube_said = condition["message"]
            if condition["reason"] == "Unschedulable":
                case.accepted = accepted.get(case.twin["metadata"]["uid"], set())
        self._each(lambda case: self._delete(case, case.twin), cases)

    def _ask_offline(self, case):
        (file := self._folder / "listing.json").write_text(json.dumps(case.listing()))
        strategy = STRATEGIES[case.small.seed % len(STRATEGIES)]
        case.placed = _moorage("place", file, file, "--strategy", strategy)
        case.explained = _moorage("explain", file, file)

    def _ask_live(self, cases):
        self._each(lambda c: self._cluster.patch(c.pod, {"spec": {"schedulingGates": None}}), cases)
        _wait(cases, self._is_decided, PATIENCE_WITH_MOORAGE)

    def _is_decided(self, case):
        """A refusal that kube-scheduler does not share gets time: the pod's volumes may be binding."""
        pod = case.pod
        if pod["spec"].get("nodeName"):
            return True
        for claim in case.objects.volume_claims(pod) if case.accepted else ():
            if is_selected(claim) and not claim["spec"].get("volumeName"):
                self._provision(case, claim)
        return not case.accepted and _refusal(pod)

    def _provision(self, case, claim):
        if key_of(claim) not in case.provisioned:
            case.provisioned.add(key_of(claim))
            # If the node was selected before, no other may be opened to the pod by a zonal volume.
            is_zonal = case.small.seed % 2 and not is_selected(case.before[key_of(claim)])
            stand_ins.provision(
                self._cluster, claim, case.small.scope.zone_key if is_zonal else HOST
            )

    def _tidy(self, case):
        pod = case.pod
        if not pod["spec"].get("nodeName"):
            self._delete(case, pod)
        if case.accepted is not None:
            said = (_refusal(pod) or {}).get("message", "with no word")
            case.check("live", pod["spec"].get("nodeName"), said)

    def _audit(self, cases):
        placed = [case for case in cases if case.accepted]
        # The watch of pods may be ahead of the watches of claims, so only a fault that lasts counts.
        for case in _wait(placed, lambda case: not any(audit.faults(case.objects, case.pod)), 3):
            case.faults += (f"live: {fault}" for fault in audit.faults(case.objects, case.pod))
        for case in (case for case in cases if not case.accepted):
            for key, old in case.before.items():
                if (new := case.objects.get(key)) and _promised(new) != _promised(old):
                    case.faults.append(f"live: refused, and yet wrote to {key}")

    def _report(self, case):
        file = self._folder / f"{case.small.name}-{case.draft.name}.json"
        file.write_text(json.dumps(case.listing(), indent=1))
        lines = [
            f"seed {case.small.seed}, {case.draft.name}: {'; '.join(sorted(case.draft.features))}",
            f"kube-scheduler: {' '.join(sorted(case.accepted)) or 'refused'} ({case.kube_said})",
            *case.faults,
            f"pod: {json.dumps(case.draft.spec)}",
            f"listing: {file}",
        ]
        self._tally.disagreements.append("\n  ".join(lines))
        print(self._tally.disagreements[-1], flush=True)


def _promised(item):
    """What a scheduler writes to a volume or a claim before it binds a pod."""
    claimed = item.get("spec", {}).get("claimRef", {}).get("name")
    return claimed, is_selected(item), item.get("status", {}).get("allocation")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", default="0:50", metavar="A:B", help="one small cluster for each")
    parser.add_argument("--rounds", type=int, default=10, help="pods for each seed")
    parser.add_argument("--together", type=int, default=50, help="seeds on one API server")
    parser.add_argument("--only", nargs="+", choices=KINDS_OF_RULE, default=KINDS_OF_RULE)
    parser.add_argument("--out", type=Path, help="the folder for listings and Moorage's logs")
    given = parser.parse_args()
    seeds, tally, began = range(*map(int, given.seeds.split(":"))), Tally(), time.monotonic()
    folder = given.out or Path(tempfile.mkdtemp(prefix="differential-"))
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("GOGC", "400")  # Kubernetes' programs take more memory, and less CPU
    os.environ.setdefault(
        "KUBE_VOLUME_SYNC", "10s"
    )  # each pass writes an event for each waiting claim
    with suppress(KeyboardInterrupt):
        for batch, first in enumerate(range(0, len(seeds), given.together)):
            strategy = STRATEGIES[batch % len(STRATEGIES)]
            with FullCluster.started() as cluster:
                cluster.script("stop-scheduler")
                with cluster.start_moorage(folder.resolve(), "--strategy", strategy):
                    together = seeds[first : first + given.together]
                    Comparison(cluster, folder, tally).run(together, given.rounds, given.only)
            print(f"{tally.pods.total():,} pods in {time.monotonic() - began:.0f} s", flush=True)
    print(tally)
    return bool(tally.disagreements)


if __name__ == "__main__":
    sys.exit(main())

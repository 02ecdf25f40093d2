"""Runs one of the deterministic simulations of the core and the store.

    python -m tests.simulation.run --kind everything --seeds 0:1000 --steps 10000

Each kind is in the file of its name.
"""

import argparse
import tempfile
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

from tests.simulation.deployments import DeploymentSimulation
from tests.simulation.everything import EverythingSimulation
from tests.simulation.machines import MachineSimulation
from tests.simulation.sharing import SharingSimulation


@contextmanager
def _folder():
    memory = Path("/dev/shm")
    with tempfile.TemporaryDirectory(dir=memory if memory.is_dir() else None) as folder:
        yield folder


KINDS = {
    "machines": MachineSimulation,
    "sharing": SharingSimulation,
    "deployments": DeploymentSimulation,
    "everything": EverythingSimulation,
}


def simulate(seed, steps, reload_every=500, kind="machines", **classes):
    """Returns how often each cause was recorded. `classes` replace the server's fleet or store."""
    with _folder() as folder:
        simulation = KINDS[kind](seed, folder, reload_every, **classes)
        with closing(simulation.server.store):
            try:
                simulation.run(steps)
            except Exception as error:
                again = f"--seeds {seed}:{seed + 1} --steps {steps} --reload-every {reload_every}"
                error.add_note(
                    f"at step {simulation.steps}: python -m tests.simulation.run --kind {kind} {again}"
                )
                raise
    return simulation.causes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="0:10", metavar="FIRST:END")
    parser.add_argument("--kind", choices=KINDS, default="machines")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--reload-every", type=int, default=500)
    arguments = parser.parse_args()
    seeds, total = range(*map(int, arguments.seeds.split(":"))), Counter()
    for seed in seeds:
        total += simulate(seed, arguments.steps, arguments.reload_every, arguments.kind)
    print(f"{len(seeds) * arguments.steps:,} steps passed, with {dict(sorted(total.items()))}")

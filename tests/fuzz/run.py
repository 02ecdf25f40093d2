"""Fuzzes one parser with Atheris. Further arguments go to libFuzzer.

pip install atheris
python -m tests.fuzz.run selector -max_total_time=120
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["moorage"]):
    from tests.fuzz.targets import TARGETS

if __name__ == "__main__":
    function, seeds = TARGETS[sys.argv[1]]
    corpus = Path(tempfile.mkdtemp(prefix="corpus-"))
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    flags = ["-max_len=1024", "-timeout=60", f"-artifact_prefix={corpus}-", *sys.argv[2:]]
    atheris.Setup([sys.argv[0], str(corpus), *flags], function)
    atheris.Fuzz()

import subprocess
import sys
from pathlib import Path

from moorage import Node, Workload
from tests.services import ADMIN

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_the_server_keeps_to_its_own_openapi_description(serve, tmp_path):
    server = serve()
    server.admin.put_node(Node("0", cpu=64, memory="1Ti", disk="1Ti", gpu=8, heartbeat=False))
    server.admin.place(Workload("0", cpu=1))
    # No answer is to be held back, and the token of this run is not to be revoked.
    fixed = '[parameters]\n"query.wait" = 0\n"query.follow" = "false"\n"path.id" = "0"\n'
    (tmp_path / "schemathesis.toml").write_text(fixed)
    result = subprocess.run(
        [
            Path(sys.executable).with_name("schemathesis"),
            *("run", f"{server.url}/openapi.json", "--header", f"Authorization: Bearer {ADMIN}"),
            *(
                "--checks",
                CHECKS,
                "--seed",
                "1",
                "--max-examples",
                "10",
                "--phases",
                "coverage,fuzzing",
            ),
            *("--suppress-health-check", "all", "--no-shrink"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-6_000:] + result.stderr[-2_000:]
    assert server.admin.last_change() > 20

"""GPUs, read by the real `pynvml` from a stand-in for NVIDIA's library."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from pynvml import NVML_ERROR_DRIVER_NOT_LOADED as NOT_LOADED
from pynvml import NVML_ERROR_GPU_IS_LOST as LOST
from pynvml import NVML_ERROR_LIB_RM_VERSION_MISMATCH as MISMATCH
from pynvml import NVML_ERROR_NO_PERMISSION as NO_PERMISSION
from pynvml import NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED
from pynvml import NVML_ERROR_UNKNOWN as UNKNOWN
from structlog.testing import capture_logs

from moorage import Workload
from moorage.agent.gpus import Gpus
from tests.services import eventually, missing

GI = 2**30
LIBRARY = "libnvidia-ml.so.1"


class Card(NamedTuple):
    name: str = "NVIDIA H100"
    gib: int = 80
    handle_result: int = 0
    memory_result: int = 0
    instances: dict | None = None  # by slot; None where there is no MIG
    nvlinks: tuple = ()  # the indexes of the cards that it has a link to
    switch: int = -1
    link_result: int = 0


H100, DISPLAY, GONE = Card(), Card("NVIDIA T400", 4), Card(handle_result=LOST)


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        missing("the stand-in for NVML needs Linux and a C compiler")
    path, source = tmp_path_factory.mktemp("nvml") / LIBRARY, Path(__file__).with_name("nvml.c")
    flags = "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}"
    subprocess.run(["cc", *flags, "-o", path, source], check=True)
    ctypes.CDLL(path)  # once it is loaded, pynvml finds it by its name
    return path


@pytest.fixture
def install(library, tmp_path, monkeypatch):
    """Puts cards in the machine, for this process and those that it starts."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent), prepend=":")
    monkeypatch.setenv("NVML_STAND_IN", str(tmp_path / "cards"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)

    def line(card, uuid, parent=-1, slot=0):
        mig_mode = -1 if card.instances is None else 1
        results = card.handle_result, card.memory_result, card.link_result
        links = sum(1 << index for index in card.nvlinks), card.switch
        return " ".join(
            map(str, (parent, slot, mig_mode, *results, *links, card.gib * GI, uuid, card.name))
        )

    def write(*cards, init_result=0):
        lines = [line(card, f"GPU-a{index}f") for index, card in enumerate(cards)] + [
            line(instance, f"MIG-b{index}{slot}", index, slot)
            for index, card in enumerate(cards)
            for slot, instance in (card.instances or {}).items()
        ]
        (tmp_path / "new").write_text("\n".join([str(init_result), *lines]))
        (tmp_path / "new").replace(tmp_path / "cards")

    return write


def detected(visible=None, wanted=None):
    """The count, those that are withheld, the GiB of each, and the model."""
    gpus = Gpus.detect(visible, wanted)
    fields = gpus.fields()
    gib = (fields.get("gpu_memory") or 0) / GI
    return fields.get("gpu", 0), gpus.withheld(), gib, gpus.labels().get("gpu_model")


def test_a_mix_has_its_least_memory_and_passes_for_no_one_model(install):
    install(Card("NVIDIA L4", 24), Card("NVIDIA A10", 23))
    assert detected() == (2, set(), 23, "mixed")
    assert Gpus.detect(None).labels()["gpu_model.1"] == "NVIDIA-A10"


def test_a_gpu_with_no_memory_of_its_own_is_counted(install):
    install(Card("NVIDIA GB10", memory_result=NOT_SUPPORTED))
    with capture_logs() as logs:
        assert detected() == (1, set(), 0, "NVIDIA-GB10")
    assert "--gpu-memory" in logs[0]["event"]


def test_a_gpu_in_mig_mode_stands_for_one_of_its_instances(install):
    instances = {
        0: Card(handle_result=NO_PERMISSION),
        2: Card("NVIDIA H100 MIG 1g.10gb", 10),
        3: Card("NVIDIA H100 MIG 3g.40gb", 40),
    }
    install(Card(memory_result=NO_PERMISSION, instances=instances))
    assert detected() == detected("0") == (1, set(), 10, "NVIDIA-H100-MIG-1g.10gb")
    assert detected("MIG-b03,MIG-b02") == (1, set(), 40, "NVIDIA-H100-MIG-3g.40gb")
    assert (Gpus.detect("GPU-a0").uuids(), [gpu.fault for gpu in Gpus.detect(None).read()][:1]) == (
        {0: "MIG-b02"},
        [None],
    )


@pytest.mark.parametrize(
    "bad",
    [
        GONE,
        Card(handle_result=UNKNOWN),
        Card(handle_result=NO_PERMISSION),
        Card(memory_result=LOST),
        Card(memory_result=NO_PERMISSION),
        Card(instances={}),
        DISPLAY,
    ],
)
def test_one_card_of_eight_is_withheld_and_the_others_keep_their_indexes(install, bad):
    install(*[H100] * 3, bad, *[H100] * 4)
    with capture_logs() as logs:
        assert detected() == (8, {3}, 80, "NVIDIA-H100")
    assert [entry["index"] for entry in logs] == [3]
    assert Gpus.detect(None).uuids()[4] == "GPU-a4f"


@pytest.mark.parametrize(
    ("sizes", "withheld"),
    [([4], set()), ([4, 24], {0}), ([80, 40, 80], set()), ([80, 24, 24, 24], set())],
)
def test_a_small_card_is_one_with_under_half_the_usual_memory(install, sizes, withheld):
    install(*(Card(gib=size) for size in sizes))
    assert detected()[1] == withheld


def test_a_small_card_is_given_out_on_request(install):
    install(DISPLAY, H100)
    assert detected("0,1") == detected(wanted=2) == (2, set(), 4, "mixed")


@pytest.mark.parametrize(("result", "cause"), [(MISMATCH, "mismatch"), (NOT_LOADED, "Not Loaded")])
def test_a_driver_that_does_not_work_is_logged(install, result, cause):
    install(H100, init_result=result)
    with capture_logs() as logs:
        assert detected() == (0, set(), 0, None)
    assert (logs[0]["log_level"], cause in logs[0]["cause"]) == ("warning", True)


@pytest.mark.parametrize(
    ("visible", "offered", "warns"),
    [
        ("2,1", [1, 2], False),
        (" 3, +0", [0, 3], False),
        ("1gpu,2", [1, 2], False),
        ("GPU-a3f,GPU-a1", [1, 3], False),
        ("", [], False),
        ("0,2,-1,1", [0, 2], True),
        ("1,4,0", [1], True),
        ("1,,0", [1], True),
        ("GPU-a2,GPU-a,GPU-a1", [2], True),
        ("GPU-c,GPU-a1", [], True),
        ("all", [], True),
        ("0,1,0", [], True),
        ("GPU-a1,GPU-a1f", [], True),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(install, visible, offered, warns):
    install(*[H100] * 4)
    with capture_logs() as logs:
        gpus = Gpus.detect(visible)
    assert (list(gpus.offered), gpus.count, bool(logs)) == (offered, 4 if offered else 0, warns)


@pytest.mark.parametrize("visible", ["0,1,2", "GPU-a0,GPU-a1,GPU-a2"])
def test_a_lost_device_does_not_end_the_list_of_visible_ones(install, visible):
    install(H100, GONE, H100, H100)
    assert detected(visible)[:2] == (4, {1, 3})


@pytest.mark.parametrize(
    ("cards", "visible", "wanted", "count", "withheld"),
    [
        ([H100] * 4, None, 2, 2, set()),
        ([H100] * 4, None, 0, 0, set()),
        ([H100] * 4, "1,2,3", 2, 3, {0}),
        ([H100] * 4, "1", 2, 2, {0}),
        ([DISPLAY, H100, H100], None, 2, 3, {0}),
        ([GONE, H100, H100], None, 2, 2, {0}),
        ([], None, 8, 8, set()),
        ([], "2,3", 2, 4, {0, 1}),
    ],
)
def test_the_operators_count_takes_the_first_of_our_devices(
    install, cards, visible, wanted, count, withheld
):
    install(*cards)
    assert detected(visible, wanted)[:2] == (count, withheld)


def test_devices_that_only_the_operator_counts_are_like_the_listed_ones(install):
    install(H100, GONE)
    assert detected(wanted=4) == (4, {1}, 80, "NVIDIA-H100")


HGX = [Card(nvlinks=tuple(range(4)), switch=index // 2) for index in range(4)]
DGX_1 = [Card(nvlinks=(*range(i // 4 * 4, i // 4 * 4 + 4), (i + 4) % 8)) for i in range(8)]
BRIDGED = [Card(nvlinks=(2,), switch=0), Card(switch=0), Card(nvlinks=(0,)), Card(switch=0)]


@pytest.mark.parametrize(
    ("cards", "visible", "groups"),
    [
        (HGX, None, [[0, 1, 2, 3]]),
        (HGX, "1,3", [[1, 3]]),
        ([GONE, *HGX[1:]], None, [[1, 2, 3]]),
        ([HGX[0]._replace(instances={0: H100}), *HGX[1:]], None, [[1, 2, 3]]),
        (DGX_1, None, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (BRIDGED, None, [[0, 2], [1, 3]]),
        ([card._replace(link_result=NOT_SUPPORTED) for card in HGX], None, [[0, 1], [2, 3]]),
        ([card._replace(link_result=UNKNOWN) for card in HGX], None, []),
        ([H100] * 4, None, []),
    ],
)
def test_gpus_are_grouped_by_nvlink_and_else_by_pcie_switch(install, cards, visible, groups):
    install(*cards)
    assert Gpus.detect(visible).fields()["gpu_groups"] == groups


# With a server


@pytest.fixture
def server(serve):
    return serve(heartbeat_interval=0.5)


def withheld_by(server):
    return [[index for index, _ in node.used_gpus] for node in server.admin.nodes()]


def test_a_workload_gets_working_devices_under_their_own_numbers(
    install, server, agent, monkeypatch
):
    install(DISPLAY, H100, GONE, H100, H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,2,1")
    note = "echo $MOORAGE_GPUS $MOORAGE_GPU_UUIDS $CUDA_DEVICE_ORDER"
    flags = f"--start=sh -c '{note}'", "--stop=true", "--list=true"
    process = agent(server, server.admin.create_token("join").secret, "--name=n", *flags)
    eventually(lambda: withheld_by(server) == [[0, 2, 3]])
    assert server.admin.place(Workload("three", gpu=3, wait=True)).state == "queued"
    server.admin.release("three")
    assert server.admin.place(Workload("two", gpu=2)).gpus == (1, 4)
    eventually(lambda: "1,4 GPU-a1f,GPU-a4f PCI_BUS_ID\n" in process.log.read_text())


def test_a_workload_gets_the_devices_that_the_agent_found_linked(install, server, agent):
    install(*BRIDGED)
    agent(server, server.admin.create_token("join").secret, "--name=n")
    eventually(server.admin.nodes)
    assert server.admin.place(Workload("pair", gpu=2)).gpus == (0, 2)


def test_a_device_is_withheld_for_as_long_as_it_is_lost(install, server, agent, file, monkeypatch):
    hurry = file(
        "sitecustomize.py", "import moorage.agent.loop as loop; loop.GPU_CHECK_SECONDS = 0.1"
    )
    monkeypatch.setenv("PYTHONPATH", str(hurry.parent), prepend=":")
    install(H100, H100, H100)
    first = agent(server, server.admin.create_token("join").secret, "--name=n")
    eventually(lambda: withheld_by(server) == [[]])
    server.admin.update_node("n", labels={"rack": "r1"})
    for cards, withheld in (([H100, GONE, H100], [1]), ([H100] * 3, []), ([H100] * 2, [2])):
        install(*cards)
        eventually(lambda withheld=withheld: withheld_by(server) == [withheld])
    node = server.admin.node("n")
    assert (node.free["gpu"], node.node.labels["rack"]) == (2_000, "r1")
    first.kill()
    install(H100, H100, H100)
    agent(server, "", "--name=n")
    eventually(lambda: server.admin.node("n").free["gpu"] == 3_000)

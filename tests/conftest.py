"""Libraries that the tests share. They use the usual cache, and none of this machine's tuning."""

import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from remote_library import RemoteLibrary, launcher
from rowloom.codegen import build
from rowloom.codegen.cli.main import main
from rowloom.codegen.library.cpu import Cpu, this_cpu
from rowloom.codegen.system.home import cache_dir
from rowloom.runtime import Kernels
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import TARGETS
from rowloom.schedules.tiles.settings import Hardware

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("quick")
# A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

HARDWARE = {"amd": Hardware(1 << 20, spare_adders=True), "intel": Hardware(2 << 20, spare_adders=False)}


def use_new_home(folder, monkeypatch):
    """For child processes too: no tuning records, and the same cache."""
    cache_dir().mkdir(parents=True, exist_ok=True)
    (folder / "cache").symlink_to(cache_dir())
    monkeypatch.setenv("ROWLOOM_HOME", str(folder))


def pytest_configure(config):
    folder, monkeypatch = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(monkeypatch.undo)
    use_new_home(Path(folder.name), monkeypatch)
    chosen, real = HARDWARE[config.getoption("--hardware", "amd")], Cpu.hardware.fget
    hardware = property(lambda cpu: real(cpu) if this_cpu().differences(cpu) else chosen)
    monkeypatch.setattr(Cpu, "hardware", hardware)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home of the test's own, for tuning records."""
    (tmp_path / "home").mkdir()
    use_new_home(tmp_path / "home", monkeypatch)
    return tmp_path / "home"


def pytest_addoption(parser):
    parser.addoption("--hardware", choices=HARDWARE, default="amd", help="whose default tiles to test")
    parser.addoption(
        "--formats", default=os.environ.get("ROWLOOM_TEST_FORMATS"), help="build only these formats"
    )


@pytest.fixture(scope="session")
def formats(request):
    """The formats that shared libraries hold: None for all."""
    return request.config.getoption("--formats")


@pytest.fixture(scope="session")
def native_build(formats):
    return build("native", formats)


@pytest.fixture(scope="session")
def kernels(native_build):
    return Kernels.load(native_build)


@pytest.fixture(scope="session")
def vectors():
    """The folder of conformance vectors that ik_llama.cpp produced."""
    folder = Path(os.environ.get("ROWLOOM_VECTORS", Path(__file__).parents[2] / "shared/formats/vectors"))
    if not folder.is_dir():
        pytest.skip("needs the conformance vectors in $ROWLOOM_VECTORS")
    return folder


@pytest.fixture
def shared_kernels(monkeypatch, native_build):
    """Lets repack and quantize use the shared library instead of linking one for each file's formats."""
    monkeypatch.setattr("rowloom.codegen.files.relayout.build", lambda *_: native_build)


@pytest.fixture(scope="session")
def remote(formats):
    """`remote(target)` is that target's library in a child process, with an empty arena."""
    running = {}

    def connect(target, formats=formats):
        if (target, formats) not in running or not running[target, formats].alive:
            command = launcher(target)
            running[target, formats] = RemoteLibrary(build(target, formats), target, command)
        running[target, formats].clear()
        return running[target, formats]

    yield connect
    for library in running.values():
        library.close()


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture
def library(remote, target):
    """Each target's library with no weights but F32, for operators."""
    return remote(target, "F32")


@pytest.fixture(params=FORMATS)
def format(request, formats):
    if formats and request.param not in formats.upper().split(","):
        pytest.skip("left out by --formats")
    return request.param


@pytest.fixture
def command(capsys):
    """Run a command, and check its status. Gives stdout, or for a failure stderr."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert ending.value.code == status, output.err
        return output.err if status else output.out

    return run


@pytest.fixture
def codegen(native_build, monkeypatch, command):
    """`command`, on the shared library."""
    for module in ("loading", "cli.commands.info"):
        monkeypatch.setattr(f"rowloom.codegen.{module}.build", lambda *arguments, **options: native_build)

    return command

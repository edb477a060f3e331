import sys

import pytest

from rowloom.codegen import build


@pytest.fixture(scope="session")
def adapters(formats):
    if sys.platform != "linux":
        pytest.skip("the adapters are for Linux")
    return build("native", formats, adapters=["llama.cpp", "ik_llama.cpp"])


@pytest.fixture
def adapter(adapters):
    return adapters / "librowloom-llama.so"

import importlib.util
import logging
import os
import random
from pathlib import Path

import numpy as np
import pytest

# Before JAX or TFDS is imported: stay on the CPU, and off the network.
os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1")
os.environ["JAX_PLATFORMS"] = os.environ.get("LONGCHAR_TEST_PLATFORM", "cpu")
# Tests spend their time compiling, not running.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"


def _seed_everything():
    """Peers draw their weights from global generators, which the tests before would have moved."""
    random.seed(0)
    np.random.seed(0)
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch").manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    _seed_everything()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    _seed_everything()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    import jax

    os.environ["LONGCHAR_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # All workers and subprocesses of a session share their compiled programs.
    base = tmp_path_factory.getbasetemp()
    compiled = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    options = {
        "compilation_cache_dir": str(compiled),
        "persistent_cache_min_compile_time_secs": 0.1,
    }
    for name, value in options.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


@pytest.fixture(autouse=True)
def _few_compiled_programs():
    """Each compiled kernel holds memory mappings, and Linux allows a process only 65,530."""
    import jax

    yield
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()


@pytest.fixture(scope="session")
def real_data():
    if "LONGCHAR_TEST_DATA" not in os.environ:
        pytest.skip("LONGCHAR_TEST_DATA is not set")
    return Path(os.environ["LONGCHAR_TEST_DATA"])


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """About 1,500 bytes in 30 documents, so that ten small steps cross the end of an epoch."""
    from tests.helpers import sentences, write_json_lines

    path = tmp_path_factory.mktemp("corpus") / "text.jsonl"
    return write_json_lines(path, [{"text": text} for text in sentences(30)])


@pytest.fixture(scope="session")
def pretrained(corpus, tmp_path_factory):
    """An unbroken run of ten steps."""
    from tests.helpers import small_run, train

    workdir = tmp_path_factory.mktemp("pretrained")
    train(small_run(corpus), workdir)
    return workdir


@pytest.fixture
def log(caplog):
    """What longchar logs, which a command does not pass on to the root logger."""
    logger = logging.getLogger("longchar")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "longchar"):
        yield caplog
    logger.removeHandler(caplog.handler)

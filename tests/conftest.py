import os

# Read when NumPy loads. OpenBLAS's threads would spin against the kernels that they are compared with.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import shutil
import tarfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock
from layerline.engine.backends.vulkan.tuning import FAST_PATHS
from layerline.engine.files.hub.cache import default_cache_dir
from layerline.engine.files.sources import convert_model, resolve_model
from layerline.engine.files.synthetic.model import Shapes, write_synthetic
from layerline.engine.graph.formats import Q8_0

from support import encoder_models, hf_models
from support.converted_families import ARCHIVE
from support.processes import Processes
from support.stores import Stores

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOLDEN = Path(__file__).parent / "golden"

TINY = Shapes(
    "qwen3", layers=6, width=96, heads=4, kv_heads=2, head_size=32, ffn_width=160, vocabulary=1100, context=2048
)
TINY_EXPERTS = replace(TINY, architecture="qwen3moe", ffn_width=64, experts=(10, 3))
TINY_WINDOWS = replace(TINY, architecture="gemma3", context=8192, window=48)  # its last layer is global
TINY_HYBRID = replace(TINY, architecture="qwen35", delta_net=(2, 4, 32))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random-weight Q8_0 model that runs in microseconds."""
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    write_synthetic(path, TINY, Q8_0)
    return path


@pytest.fixture(scope="session")
def tiny_hybrid(tmp_path_factory):
    """Likewise, with recurrent layers."""
    path = tmp_path_factory.mktemp("models") / "hybrid.gguf"
    write_synthetic(path, TINY_HYBRID, Q8_0)
    return path


@pytest.fixture(scope="session")
def every_layer_model(tmp_path_factory):
    """It has attention, DeltaNet and experts. Every expert is used, so that no near-tie changes the result."""
    path = tmp_path_factory.mktemp("models") / "every-layer.gguf"
    write_synthetic(path, replace(TINY_HYBRID, architecture="qwen35moe", layers=4, ffn_width=64, experts=(3, 3)), Q8_0)
    return path


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests, and the processes they start, leave the user's cache and settings alone."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("LAYERLINE_")]:
            patch.delenv(name)
        patch.setenv("LAYERLINE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LAYERLINE_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        patch.setenv("LAYERLINE_STORES", "none")  # workers then fetch their weights, as on another machine
        # Tests of Vulkan and WebGPU are meant for every fast path, whatever its speed.
        paths = ",".join(f"{path}=1" for path in FAST_PATHS)
        patch.setenv("VULKAN_TUNING", f"{paths},{os.environ.get('VULKAN_TUNING', '')}")
        patch.setenv("WEBGPU_TUNING", f"packed_dot=1,{os.environ.get('WEBGPU_TUNING', '')}")
        yield


@pytest.fixture(scope="session", autouse=True)
def one_thread_by_default():
    """On small models a second thread only spins, on a core that other tests need. Tests of threads name a count."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layerline.engine.backends.detect.default_threads", lambda: 1)
        yield


@pytest.fixture
def stores(tmp_path, monkeypatch):
    return Stores(tmp_path / "home", monkeypatch)


def converted_once(source, tmp_path_factory):
    """One of xdist's processes converts it, and each takes a copy into its own cache."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "conversions"
    with FileLock(f"{shared}.lock"):
        made = resolve_model(source, shared)
    (folder := default_cache_dir() / made.parent.relative_to(shared)).mkdir(parents=True, exist_ok=True)
    for file in made, made.with_name(f".{made.name}.commit"):
        if file.exists() and not (folder / file.name).exists():
            shutil.copy(file, folder)
    return resolve_model(source)


@pytest.fixture(scope="session")
def smollm(private_cache, tmp_path_factory):
    """The real SmolLM2-135M-Instruct in Q8_0, downloaded once into the Hugging Face cache."""
    return converted_once(SMOLLM, tmp_path_factory)


@pytest.fixture(scope="session")
def smollm_f16(private_cache, tmp_path_factory):
    return converted_once(f"{SMOLLM}:F16", tmp_path_factory)


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


def pytest_xdist_auto_num_workers():
    """One more than there are cores, since a cluster test spends a third of its time waiting."""
    return min(os.cpu_count() + 1, 8)


def pytest_addoption(parser):
    parser.addoption("--emulate-cuda", action="store_true", help="run the CUDA kernels on the CPU, slowly")


def pytest_configure(config):
    if config.getoption("--emulate-cuda"):
        from support import cuda_emulator

        cuda_emulator.install()


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """Gives the GGUF file of one of the small Hugging Face models."""

    @cache
    def convert(name, quant="F32"):
        folder = hf_models.write_folder(name, tmp_path_factory.mktemp(name))
        convert_model(str(folder), folder / "model.gguf", quant)
        return folder / "model.gguf"

    return convert


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """A folder of small models that llama.cpp's converter wrote. NAME.npz has the logits of NAME.gguf."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("families"), filter="data")
    return folder


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """Likewise, of models that pool or see. The latter have an mmproj-NAME.gguf."""
    with tarfile.open(encoder_models.ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("encoders"), filter="data")
    return folder

"""Every CUDA kernel compiles for old and new cards with nothing but pip's NVRTC. Needs no GPU."""

import ctypes
import sysconfig
from pathlib import Path

import pytest
from layerline.engine.backends.cuda import sources
from layerline.engine.backends.cuda.nvrtc import Nvrtc
from layerline.engine.errors import BackendError
from layerline.engine.graph.formats import NATIVE_FORMATS
from layerline.engine.graph.ops import Attention, Buffer, KvCache
from layerline.engine.kv_cache.quantization import CODECS
from layerline.engine.kv_cache.streaming import Sinks

BUFFER, CACHE = Buffer("", 0), KvCache(0, 1, 32, CODECS["turbo:3+qjl"], Sinks(4, 512))
DEFINES = {
    "rowwise.cu": {},
    "top_k.cu": {"LEAST": 80, "MOST": 127},
    "unpack.cu": {"FORMAT": "Q8_0"},
    "matmul.cu": {"FORMAT": "Q4_K", "TOKEN_TILES": 1, "ROW_TILES": 1, "WARPS": 16, "IS_GATED": 1, "MAY_OVERFLOW": 1},
    "matvec.cu": {"FORMAT": "Q6_K", "NORMS": 1, "MAY_OVERFLOW": 1},
    "attention.cu": sources.attention_defines(Attention(BUFFER, 1, CACHE, 1.0, BUFFER, 512, BUFFER)),
    "routing.cu": {"EXPERTS": 128, "USED": 8, "GATES_SHARED": 1},
    "experts.cu": {"FORMAT": "Q6_K", "TOKEN_TILES": 2, "WARPS": 3, "ACTIVATION": 0},
    "grouped_experts.cu": {"FORMAT": "Q4_K", "TOKEN_TILES": 4, "WARPS": 8, "ACTIVATION": 1},
    "hopper_matmul.cu": {"FORMAT": "Q4_K", "TOKEN_TILES": 1, "WARPS": 8, "STAGES": 6},
    "delta_net.cu": {"HEAD_SIZE": 128, "KEY_HEADS": 16, "VALUE_HEADS": 32},
}


def nvrtc(version):
    found = list(Path(sysconfig.get_path("purelib"), "nvidia").glob(f"*/lib/libnvrtc.so.{version}"))
    if not found:
        pytest.skip(f"NVRTC {version} is not installed")
    ctypes.CDLL(next(found[0].parent.glob(f"libnvrtc-builtins.so.{version}.*")))
    return Nvrtc(str(found[0]))


def assert_compiles(version, capability, file, defines):
    options = (
        *sources.options_for(defines),
        *sources.CUPY_OPTIONS,
        f"-arch=sm_{sources.OWN_TARGETS.get(file, capability)}",
    )
    assert nvrtc(version).compile(sources.source_of(file), options).startswith(b"\x7fELF")


@pytest.mark.parametrize(("version", "capability"), [(12, 61), (13, 75), (13, 90)])
@pytest.mark.parametrize("file", sorted(path.name for path in Path(sources.__file__).parent.glob("kernels/*.cu")))
def test_each_file_compiles(file, version, capability):
    if (version, capability) == (13, 75) and file in sources.OWN_TARGETS:
        pytest.skip("it is for one kind of card")
    assert_compiles(version, capability, file, DEFINES[file])


@pytest.mark.parametrize("fmt", NATIVE_FORMATS, ids=lambda fmt: fmt.name)
def test_each_format_compiles_for_the_oldest_card(fmt):
    assert_compiles(12, 61, "unpack.cu", {"FORMAT": fmt.name})


def test_a_cubin_is_kept_and_survives_damage_and_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    compiler, order = nvrtc(13), ('extern "C" __global__ void one(int *x) { *x = 1; }', ["-arch=sm_90a"])
    image = compiler.compile_once(*order, tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert compiler.compile_once(*order, tmp_path) == compiler.compile_once(*order, path / "under a file") == image
    with pytest.raises(BackendError, match=r"did not compile.*undefined"):
        compiler.compile_once(order[0].replace("*x = 1", "*y = 1"), order[1], tmp_path)
    monkeypatch.delattr(Nvrtc, "compile")
    assert compiler.compile_once(*order, tmp_path) == image

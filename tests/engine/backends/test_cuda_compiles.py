"""Every CUDA kernel compiles for old and new cards with nothing but pip's NVRTC. Needs no GPU."""

import ctypes
import multiprocessing
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from layerline.engine.backends.cuda import sources
from layerline.engine.errors import BackendError
from layerline.engine.graph.formats import ALL_FORMATS
from layerline.engine.graph.ops import Attention, Buffer, Gating, KvCache, Route
from layerline.engine.graph.sparse_ops import RowCache, SparseAttention
from layerline.engine.kv_cache.quantization import CODECS
from layerline.engine.kv_cache.streaming import Sinks

pytest.importorskip("cuda.bindings")
from layerline.engine.backends.cuda import nvrtc

BUFFER, CACHE = Buffer("", 0), KvCache(0, 1, 32, CODECS["turbo:3+qjl"], Sinks(4, 512))
RECURRENT = {
    "KEY_SIZE": 128,
    "VALUE_SIZE": 128,
    "KEY_HEADS": 16,
    "VALUE_HEADS": 32,
    "X_WIDTH": 12352,
    "IS_GROUPED": 1,
    "GATES_BY_SIGMOID": 1,
    "HAS_KEPT": 1,
}
DEFINES = {
    "rowwise.cu": {},
    "top_k.cu": {"LEAST": 80, "MOST": 127},
    "unpack.cu": {"FORMAT": "Q8_0"},
    "matmul.cu": {"FORMAT": "Q4_K", "TOKEN_TILES": 1, "ROW_TILES": 1, "WARPS": 16, "IS_GATED": 1, "MAY_OVERFLOW": 1},
    "matvec.cu": {"FORMAT": "Q4_K", "NEXT_FORMAT": "Q6_K", "NORMS": 1, "MAY_OVERFLOW": 1},
    "staged_matmul.cu": {"FORMAT": "Q4_K", "TOKEN_TILES": 4, "GATING": 1, "MAY_OVERFLOW": 1, "HALF_LAYOUT": "HALVES"},
    "one_row_experts.cu": {"FORMAT": "Q4_K", "ACTIVATION": 0, "IS_DOWN": 1, "NORMS": 0, "MAY_OVERFLOW": 1}
    | sources.routing_defines(128, 8, True, Route(BUFFER, 8, BUFFER)),
    "retile.cu": {"SPAN_BYTES": 144, "BLOCK_BYTES": 144, "PIECE_BITS": 4, "LANES": 8},
    **dict.fromkeys(
        ("prompt_attention.cu", "hopper_attention.cu"),
        sources.attention_defines(Attention(BUFFER, 1, KvCache(0, 1, 64, CODECS["q8_0"]), 1.0, BUFFER, 512)),
    ),
    "attention.cu": sources.attention_defines(Attention(BUFFER, 1, CACHE, 1.0, BUFFER, 512, BUFFER)),
    "rope.cu": sources.attention_defines(Attention(BUFFER, 1, CACHE, 1.0, BUFFER, 512, BUFFER)),
    "routing.cu": sources.routing_defines(128, 8, True, Route(BUFFER, 8, BUFFER, gating=Gating(groups=4))),
    "head_matmul.cu": {"FORMAT": "Q8_0", "TOKEN_TILES": 2, "WARPS": 4},
    "experts.cu": {"FORMAT": "Q6_K", "TOKEN_TILES": 2, "WARPS": 3, "ACTIVATION": 0, "MAY_OVERFLOW": 1, "IS_AFFINE": 1},
    "grouped_experts.cu": {"FORMAT": "Q4_K", "TOKEN_TILES": 4, "WARPS": 8, "ACTIVATION": 1},
    "hopper_matmul.cu": {"FORMAT": "Q4_K", "TOKEN_TILES": 1, "WARPS": 8, "STAGES": 6},
    "delta_net.cu": RECURRENT,
    "mamba.cu": RECURRENT,
    "streams.cu": {},
    "train_rows.cu": {"VECTOR": 4, "OPERAND_BYTES": 2},
    "train_softmax.cu": {"VECTOR": 4, "OPERAND_BYTES": 2},
    "train_unpack.cu": {"VECTOR": 4, "OPERAND_BYTES": 4, "FORMAT": "Q4_K"},
    "train_delta_rule.cu": {"VECTOR": 4, "OPERAND_BYTES": 2, "SIZE": 32},
    "row_cache.cu": {},
    "choose_blocks.cu": {"HEADS": 32, "SIZE": 128},
    "sparse_attention.cu": sources.sparse_attention_defines(
        SparseAttention(BUFFER, 64, 576, RowCache(0, "", 576), 1.0, Buffer("", 64 * 512), 1, Buffer("", 2049))
    ),
}


def library(version):
    found = list(Path(sysconfig.get_path("purelib"), "nvidia").glob(f"*/lib/libnvrtc.so.{version}"))
    return found[0] if found else pytest.skip(f"NVRTC {version} is not installed")


def compile_with(path, source, options, folder):
    for file in next(path.parent.glob("libnvrtc-builtins.so.*")), path:
        ctypes.CDLL(file)
    return nvrtc.nvrtc.nvrtcVersion()[1], nvrtc.cached_cubin(source, options, folder)


@pytest.fixture(scope="module")
def assert_compiles(pytestconfig, tmp_path_factory):
    """The bindings take the NVRTC that a process has loaded, so each version gets a process.

    What has compiled is kept between runs, under a digest of its whole source, its options and NVRTC's version.
    """
    kept = getattr(pytestconfig, "cache", None)
    folder = kept.mkdir("cubins") if kept else tmp_path_factory.mktemp("cubins")
    pools = {version: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for version in (12, 13)}

    def check(version, capability, file, defines):
        target = f"-arch=sm_{sources.OWN_TARGETS.get(file, capability)}"
        options = *sources.options_for(defines), *sources.CUPY_OPTIONS, target
        source = sources.source_of(file, defines)
        used, image = pools[version].submit(compile_with, library(version), source, options, folder).result()
        assert (used, image[:4]) == (version, b"\x7fELF")

    with pools[12], pools[13]:
        yield check


@pytest.mark.parametrize(("version", "capability"), [(12, 61), (13, 75), (13, 90)])
@pytest.mark.parametrize("file", sorted(path.name for path in Path(sources.__file__).parent.glob("kernels/*.cu")))
def test_each_file_compiles(assert_compiles, file, version, capability):
    if (version, capability) == (13, 75) and file in sources.OWN_TARGETS:
        pytest.skip("it is for one kind of card")
    assert_compiles(version, capability, file, DEFINES[file])


@pytest.mark.parametrize(("version", "capability"), [(12, 61), (13, 90)])
@pytest.mark.parametrize("file", ["rope.cu", "attention.cu"])
def test_the_latent_cache_compiles(assert_compiles, file, version, capability):
    op = Attention(BUFFER, 20, KvCache(0, 1, 576, latent=512), 1.0, BUFFER)
    assert_compiles(version, capability, file, sources.attention_defines(op))


@pytest.mark.parametrize("fmt", ALL_FORMATS, ids=lambda fmt: fmt.name)
def test_each_format_compiles_for_the_oldest_card(assert_compiles, fmt):
    assert_compiles(12, 61, "unpack.cu", {"FORMAT": fmt.name})


def test_a_cubin_is_kept_and_survives_damage_and_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    library(13)
    order = ('extern "C" __global__ void one(int *x) { *x = 1; }', ["-arch=sm_90a"])
    image = nvrtc.cached_cubin(*order, tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert nvrtc.cached_cubin(*order, tmp_path) == nvrtc.cached_cubin(*order, path / "under a file") == image
    with pytest.raises(BackendError, match=r"did not compile.*undefined"):
        nvrtc.cached_cubin(order[0].replace("*x = 1", "*y = 1"), order[1], tmp_path)
    monkeypatch.delattr(nvrtc, "compile_cubin")
    assert nvrtc.cached_cubin(*order, tmp_path) == image

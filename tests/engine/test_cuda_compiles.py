"""Every CUDA kernel compiles for old and new cards with nothing but pip's NVRTC. Needs no GPU."""

import ctypes
import sysconfig
from pathlib import Path

import pytest
from layerline.engine.backends.cuda import sources
from layerline.engine.cache_codec import CODECS
from layerline.engine.formats import NATIVE_FORMATS
from layerline.engine.ops import Attention, Buffer, KvCache
from layerline.engine.sinks import Sinks

BUFFER, CACHE = Buffer("", 0), KvCache(0, 1, 32, CODECS["turbo:3+qjl"], Sinks(4, 512))
DEFINES = {
    "rowwise.cu": {},
    "shortlist.cu": {"LEAST": 80, "MOST": 127},
    "unpack.cu": {"FORMAT": "Q8_0"},
    "matmul.cu": {"FORMAT": "Q4_K", "TOKEN_TILES": 1, "ROW_TILES": 1, "WARPS": 16},
    "matvec.cu": {"FORMAT": "Q6_K", "NORMS": 1},
    "attention.cu": sources.attention_defines(Attention(BUFFER, 1, CACHE, 1.0, BUFFER, 512, BUFFER)),
    "routing.cu": {"EXPERTS": 128, "USED": 8},
    "experts.cu": {"FORMAT": "Q6_K", "TOKEN_TILES": 2, "WARPS": 3},
    "delta_net.cu": {"HEAD_SIZE": 128, "KEY_HEADS": 16, "VALUE_HEADS": 32},
}


def assert_compiles(version, capability, file, defines):
    found = list(Path(sysconfig.get_path("purelib"), "nvidia").glob(f"*/lib/libnvrtc.so.{version}"))
    if not found:
        pytest.skip(f"NVRTC {version} is not installed")
    ctypes.CDLL(next(found[0].parent.glob(f"libnvrtc-builtins.so.{version}.*")))
    nvrtc, program = ctypes.CDLL(found[0]), ctypes.c_void_p()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), sources.source_of(file).encode(), None, 0, None, None)
    options = [option.encode() for option in (*sources.options_for(defines), f"-arch=sm_{capability}")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size := ctypes.c_size_t()))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log.value.decode()


@pytest.mark.parametrize(("version", "capability"), [(12, 61), (13, 75), (13, 90)])
@pytest.mark.parametrize("file", sorted(path.name for path in Path(sources.__file__).parent.glob("kernels/*.cu")))
def test_each_file_compiles(file, version, capability):
    assert_compiles(version, capability, file, DEFINES[file])


@pytest.mark.parametrize("fmt", NATIVE_FORMATS, ids=lambda fmt: fmt.name)
def test_each_format_compiles_for_the_oldest_card(fmt):
    assert_compiles(12, 61, "unpack.cu", {"FORMAT": fmt.name})

"""Puts shaders together from the Jinja templates in shaders/, in which a line that starts with % is a statement.

Templates unroll the inner loops, because WebGPU's compilers guard each loop against running for ever, and drivers
then cannot. A template declares its buffers without numbers, and its uniform as `struct Sizes` of u32 and f32.
"""

import re
import struct
from functools import cache
from pathlib import Path

from jinja2 import StrictUndefined, Template

from .gpu import Dispatch, Shader

FOLDER = Path(__file__).parent / "shaders"

_INCLUDE = re.compile(r'^% include "(\w+\.wgsl)"\n', re.MULTILINE)
_BINDING = re.compile(r"^var<(uniform|storage, read|storage, read_write)> (\w+)", re.MULTILINE)
_BINDING_TYPES = {"uniform": "uniform", "storage, read": "read-only-storage", "storage, read_write": "storage"}


def _text(name: str) -> str:
    """Files are included as text, so that their macros and variables carry over."""
    return _INCLUDE.sub(lambda found: _text(found[1]), (FOLDER / name).read_text(encoding="utf-8"))


@cache
def _template(name: str) -> Template:
    text = _text("common.wgsl") + _text(f"{name}.wgsl")
    return Template(text, undefined=StrictUndefined, line_statement_prefix="%")


@cache
def shader(name: str, **constants: object) -> Shader:
    text = re.sub(r" *//.*", "", _template(name).render(constants))
    bindings = {buffer: _BINDING_TYPES[kind] for kind, buffer in _BINDING.findall(text)}
    numbers = {buffer: number for number, buffer in enumerate(bindings)}
    source = _BINDING.sub(lambda found: f"@group(0) @binding({numbers[found[2]]}) {found[0]}", text)
    (uniform,) = re.findall(r"struct Sizes \{(.*?)\}", text, re.DOTALL)
    fields = {field: "f" if kind == "f32" else "I" for field, kind in re.findall(r"(\w+): (\w+)", uniform)}
    return Shader(name, source, bindings, fields)


def with_constant_sizes(dispatch: Dispatch) -> Dispatch:
    """A shader for this dispatch alone, which need not wait for its uniform. A browser would refuse its barriers."""
    code = dispatch.shader
    values = struct.unpack("<" + "".join(code.fields.values()), dispatch.uniform)
    literals = ", ".join(f"{value}{'f' if isinstance(value, float) else 'u'}" for value in values)
    declared = f"var<private> sizes: Sizes = Sizes({literals});"
    source = code.source.replace("@group(0) @binding(0) var<uniform> sizes: Sizes;", declared)
    return dispatch._replace(shader=code._replace(source=source))

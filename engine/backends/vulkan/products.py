"""Chooses the shader, and its tile sizes, for a matrix product."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from ...graph.formats import F32
from ...units import ceil_div
from .commands import Dispatch, Region
from .gpu import Gpu, Kernel, power_of_two_from
from .tiling import GROUP, TILE_ROWS, Tiling
from .weights import Matrix

_LEAST_BLOCK = 32
_EXPERT_BLOCKS = 2  # of tokens, side by side; a workgroup loops over any more


class Operand(IntEnum):
    """output.glsl's forms of activations."""

    FLOATS = 0
    BYTES = 1
    HALVES = 2


class Routing(NamedTuple):
    """Makes a product one of experts."""

    table: Region
    experts: int
    used: int
    sharing: int  # this many consecutive choices read the same row
    routes_stride: int
    layer_routes: Region  # see ExpertFfn


class Product(NamedTuple):
    floats: Region
    operand: Region | None
    units: Region | None  # see output.glsl
    rows: int  # of activations
    result: Region
    result_stride: int  # in values
    accumulate: bool = False
    routing: Routing | None = None


def is_few(gpu: Gpu, rows: int) -> bool:
    return rows <= gpu.tuning.vector_limit


def operand_for(gpu: Gpu, rows: int) -> Operand:
    if is_few(gpu, rows):
        return Operand.BYTES if gpu.tuning.integer_dot else Operand.FLOATS
    return Operand.HALVES if gpu.tuning.cooperative_matrices else Operand.FLOATS


def multiply(gpu: Gpu, matrices: Sequence[Matrix], product: Product) -> Iterator[Dispatch]:
    routing, operand = product.routing, operand_for(gpu, product.rows)
    for index, matrix in enumerate(matrices):
        reads_floats = not _suits(operand, matrix.tiling)
        if is_few(gpu, product.rows):
            kernel, grid = _matvec(gpu, matrix, product, integer_dot=not reads_floats)
        else:
            kernel, grid = _matmul(gpu, matrix, product, is_cooperative=not reads_floats)
        x, result = product.floats if reads_floats else product.operand, product.result.part(4 * matrix.first_row)
        table, layer_routes = (routing.table, routing.layer_routes) if routing else (None, None)
        pointers = matrix.tiles, matrix.grid, matrix.affine, x, result, table, product.units, layer_routes
        sizes = matrix.rows, matrix.groups, product.rows, product.result_stride
        sizes += (routing.sharing, routing.used, routing.routes_stride) if routing else (1, 1, 0)
        operations = 2 * matrix.rows * matrix.groups * GROUP * product.rows * (routing.used if routing else 1)
        yield Dispatch(kernel, grid, [*pointers, *sizes, product.accumulate], index == 0, operations)


def _suits(operand: Operand, tiling: Tiling) -> bool:
    """F32 matrices are routers and the like, where rounding would change choices."""
    if operand == Operand.BYTES:
        return not tiling.is_dense
    return operand == Operand.HALVES and tiling.type_id != F32.type_id


def _matvec(gpu: Gpu, matrix: Matrix, product: Product, integer_dot: bool) -> tuple[Kernel, tuple[int, ...]]:
    tuning, routing = gpu.tuning, product.routing
    tokens = 1 if routing else min(product.rows, tuning.vector_tokens)
    threads = min(tuning.vector_threads, max(64, TILE_ROWS * power_of_two_from(matrix.groups)))
    # Registers bound the loads in flight, and a short row has few to make.
    room = tuning.vector_in_flight // (2 if tokens > 2 else 1) // max(1, matrix.tiling.low.bits // 8)
    in_flight = max(1, min(room, power_of_two_from(ceil_div(matrix.groups * TILE_ROWS, threads))))
    kernel = Kernel("matvec", threads, _constants(matrix.tiling, product, tokens, in_flight), integer_dot)
    return kernel, (
        product.rows * routing.used if routing else product.rows // tokens,
        ceil_div(matrix.rows, TILE_ROWS),
    )


def _matmul(gpu: Gpu, matrix: Matrix, product: Product, is_cooperative: bool) -> tuple[Kernel, tuple[int, ...]]:
    tuning, routing = gpu.tuning, product.routing
    expected = ceil_div(product.rows * routing.used, routing.experts) if routing else product.rows
    tokens = min(tuning.block_tokens, max(_LEAST_BLOCK, power_of_two_from(expected)))
    # Twice the patch for each subgroup is a fifth faster on NVIDIA's cards. Others may lack the registers.
    has_large_patches = is_cooperative and gpu.hardware.is_nvidia and not routing
    fit = _fit_cooperative if is_cooperative else _fit_plain
    shader, threads, rows, tokens, *more = fit(
        gpu, tuning.block_threads >> has_large_patches, tuning.block_rows, tokens
    )
    kernel = Kernel(shader, threads, _constants(matrix.tiling, product, rows, tokens, *more))
    if routing:
        return kernel, (_EXPERT_BLOCKS * ceil_div(expected, tokens), ceil_div(matrix.rows, rows), routing.experts)
    return kernel, (ceil_div(product.rows, tokens), ceil_div(matrix.rows, rows))


def _fit_plain(gpu: Gpu, threads: int, rows: int, tokens: int) -> tuple[str, int, int, int]:
    tokens = min(tokens, 64)  # a thread's patch must stay in registers
    while 4 * GROUP * (rows + tokens) > gpu.hardware.limits.maxComputeSharedMemorySize:
        rows //= 2
    return "matmul", threads, rows, tokens


def _fit_cooperative(gpu: Gpu, threads: int, rows: int, tokens: int) -> tuple[str, int, int, int, int, int]:
    (m, n, _), size, depth = gpu.hardware.fragments[0], gpu.hardware.subgroup_size, gpu.tuning.block_depth
    while True:
        subgroups = max(1, min(threads // size, rows * tokens // (m * n)))
        shared_bytes = max((rows + tokens) * (2 * GROUP * depth + 16), subgroups * 4 * m * n) + 16
        if shared_bytes <= gpu.hardware.limits.maxComputeSharedMemorySize:
            break
        if depth > 1:
            depth //= 2
        else:
            rows, tokens = (rows // 2, tokens) if rows > tokens else (rows, tokens // 2)
    # The squarest patches load the fewest fragments.
    across, down = 1, 1
    while across * down < subgroups:
        is_wider = rows // across // n >= tokens // down // m
        across, down = (2 * across, down) if is_wider else (across, 2 * down)
    return "matmul_cooperative", subgroups * size, rows, tokens, depth, down


def _constants(tiling: Tiling, product: Product, *sizes: int) -> tuple[tuple[int, int], ...]:
    return (*enumerate((product.routing is not None, *sizes), 1), *tiling.constants)

#version 450
// The product for many tokens, on matrix cores. DEPTH groups of a block's rows and tokens at a time pass through shared
// memory as F16, and the next are loaded while those are multiplied. Each subgroup sums a patch of the result.
#include "common.glsl"
#include "cooperative.glsl"
#include "product.glsl"

layout(constant_id = 2) const uint BLOCK_ROWS = 128;
layout(constant_id = 3) const uint BLOCK_TOKENS = 128;
layout(constant_id = 4) const uint DEPTH = 2;
layout(constant_id = 5) const uint DOWN = 2;  // subgroups along tokens
const uint ACROSS = THREADS / SUBGROUP_SIZE / DOWN;
const uint PATCH_ROWS = BLOCK_ROWS / ACROSS / N, PATCH_TOKENS = BLOCK_TOKENS / DOWN / M;  // fragments
const uint VECTORS = 4 * DEPTH;   // of 8 halves, in a row
const uint STRIDE = VECTORS + 1;  // the padding spreads rows over the banks
const uint WEIGHT_LOADS = (BLOCK_ROWS * DEPTH + THREADS - 1) / THREADS;
const uint INPUT_LOADS = (BLOCK_TOKENS * VECTORS + THREADS - 1) / THREADS;
const uint INPUTS = BLOCK_ROWS * STRIDE, HALVES_END = INPUTS + BLOCK_TOKENS * STRIDE;
const uint FRAGMENT_QUADS = M * N / 4, FINISHED = THREADS / SUBGROUP_SIZE * FRAGMENT_QUADS;

// [rows, then tokens][STRIDE] of halves. At the end it holds a fragment of F32 sums for each subgroup.
shared uvec4 staged[HALVES_END > FINISHED ? HALVES_END : FINISHED];
shared bool has_units;  // other than 1, among the block's tokens. Loading each cell's would cost 2%

Group next_weights[WEIGHT_LOADS];
uvec4 next_inputs[INPUT_LOADS];
uint input_starts[INPUT_LOADS];

// Values 0, 2, 1 and 3 of a quad.
uvec2 quad_halves(Group group, uint quad) {
    if (FORMAT == F16) {
        const uint first = group.words[2 * quad], second = group.words[2 * quad + 1];
        return uvec2(first & 0xffffu | second << 16, first >> 16 | second & 0xffff0000u);
    }
    if (IS_DENSE || FORMAT == MXFP4) return to_halves(quad_values(group, quad).xzyw);  // these may not fit in F16
    // The half with bits 0x64cc is exactly 1024 + cc. Where codes are large, and so scales would be subnormal, they
    // count in sixteenths: 0x54cc is 64 + cc / 16.
    const bool is_fine = HAS_GRID && FORMAT != IQ3_S;
    const uint bias = is_fine ? 0x54005400u : 0x64006400u;
    const uint codes = unsigned_codes(group, quad);
    const uvec2 factors = to_halves(vec2(group.scale[quad / 4] * (is_fine ? 16 : 1), group.offset[quad / 4]).xxyy);
    uvec2 halves;
    UNROLL for (uint odd = 0; odd < 2; odd++) {
        const f16vec2 biased = unpackFloat2x16(codes >> 8 * odd & 0x00ff00ffu | bias);
        precise f16vec2 centered = biased - unpackFloat2x16(bias + BYTE_ZERO * 0x10001u);
        const f16vec2 scale = unpackFloat2x16(factors.x);
        halves[odd] = packFloat2x16(HAS_OFFSET ? fma(centered, scale, unpackFloat2x16(factors.y)) : centered * scale);
    }
    return halves;
}

// Past the last group, weights repeat and inputs are zero.
void load_next(Words tiles, uint first_row, uint first_group) {
    UNROLL for (uint load = 0; load < WEIGHT_LOADS; load++) {
        const uint index = load * THREADS + THREAD, row = min(first_row + index % BLOCK_ROWS, rows - 1);
        next_weights[load] = load_group(tiles, grid, groups, row, min(first_group + index / BLOCK_ROWS % DEPTH, groups - 1));
    }
    const uint vector = 4 * first_group + THREAD % VECTORS;
    UNROLL for (uint load = 0; load < INPUT_LOADS; load++) {
        const uvec4 halves = x.at[input_starts[load] + min(vector, 4 * groups - 1)];
        next_inputs[load] = vector < 4 * groups ? halves : uvec4(0);
    }
}

void share_next() {
    UNROLL for (uint load = 0; load < WEIGHT_LOADS; load++) {
        const uint index = load * THREADS + THREAD, start = index % BLOCK_ROWS * STRIDE + index / BLOCK_ROWS * 4;
        if (index < BLOCK_ROWS * DEPTH) {
            UNROLL for (uint vector = 0; vector < 4; vector++)
                staged[start + vector] =
                    uvec4(quad_halves(next_weights[load], 2 * vector), quad_halves(next_weights[load], 2 * vector + 1));
        }
    }
    UNROLL for (uint load = 0; load < INPUT_LOADS; load++) {
        const uint token = (load * THREADS + THREAD) / VECTORS;
        if (token < BLOCK_TOKENS) staged[INPUTS + token * STRIDE + THREAD % VECTORS] = next_inputs[load];
    }
}

float unit_of(uint token) { return units.at[EXPERTS ? token / used : token]; }

void multiply_block(Words tiles, uint first_row, uint first_token, uint count) {
    const uint own_row = gl_SubgroupID % ACROSS * PATCH_ROWS * N;
    const uint own_token = gl_SubgroupID / ACROSS * PATCH_TOKENS * M;
    Sums sums[PATCH_TOKENS * PATCH_ROWS];
    UNROLL for (uint index = 0; index < PATCH_TOKENS * PATCH_ROWS; index++) sums[index] = Sums(0);
    UNROLL for (uint load = 0; load < INPUT_LOADS; load++) {
        const uint token = listed_token(min(first_token + (load * THREADS + THREAD) / VECTORS, count - 1));
        input_starts[load] = input_of(token) * groups * 4;
    }

    if (THREAD == 0) has_units = false;
    barrier();
    load_next(tiles, first_row, 0);
    for (uint token = first_token + THREAD; token < min(count, first_token + BLOCK_TOKENS); token += THREADS)
        if (unit_of(listed_token(token)) != 1) has_units = true;
    for (uint group = 0; group < groups; group += DEPTH) {
        share_next();
        barrier();
        load_next(tiles, first_row, group + DEPTH);
        UNROLL for (uint vector = 0; vector < VECTORS; vector += K / 8) {
            Right right[PATCH_ROWS];
            UNROLL for (uint row = 0; row < PATCH_ROWS; row++)
                coopMatLoad(right[row], staged, (own_row + row * N) * STRIDE + vector, STRIDE, BY_COLUMNS);
            UNROLL for (uint token = 0; token < PATCH_TOKENS; token++) {
                Left left;
                coopMatLoad(left, staged, INPUTS + (own_token + token * M) * STRIDE + vector, STRIDE, BY_ROWS);
                UNROLL for (uint row = 0; row < PATCH_ROWS; row++)
                    sums[token * PATCH_ROWS + row] = coopMatMulAdd(left, right[row], sums[token * PATCH_ROWS + row]);
            }
        }
        barrier();
    }

    // Which thread holds which sum is the driver's secret, so each fragment passes through shared memory.
    const uint patch_row = first_row + own_row, patch_token = first_token + own_token, own = gl_SubgroupID * FRAGMENT_QUADS;
    const bool is_scaled = has_units, is_aligned = uvec2(result).x % 16 == 0 && result_stride % 4 == 0;
    const bool is_inside = patch_row + PATCH_ROWS * N <= rows && patch_token + PATCH_TOKENS * M <= count;
    const bool is_plain = !EXPERTS && !is_scaled && IS_NULL(affine) && is_aligned && is_inside;
    UNROLL for (uint index = 0; index < PATCH_TOKENS * PATCH_ROWS; index++) {
        const uint top = patch_token + index / PATCH_ROWS * M, left = patch_row + index % PATCH_ROWS * N;
        coopMatStore(sums[index], staged, own, N / 4, BY_ROWS);
        subgroupBarrier();
        if (is_plain) {
            UNROLL for (uint first = 0; first < FRAGMENT_QUADS; first += SUBGROUP_SIZE) {
                const uint quad = first + gl_SubgroupInvocationID;
                const uint at = ((top + 4 * quad / N) * result_stride + left + 4 * quad % N) / 4;
                if (FRAGMENT_QUADS < SUBGROUP_SIZE && quad >= FRAGMENT_QUADS) continue;
                vec4 four = uintBitsToFloat(staged[own + quad]);
                if (accumulate) four += OutFloats4(result).at[at];
                OutFloats4(result).at[at] = four;
            }
        } else {
            [[dont_unroll]] for (uint cell = gl_SubgroupInvocationID; cell < M * N; cell += SUBGROUP_SIZE) {
                const uint token = top + cell / N, row = left + cell % N;
                if (token >= count || row >= rows) continue;
                const uint listed = listed_token(token);
                float sum = uintBitsToFloat(staged[own + cell / 4][cell % 4]);
                if (is_scaled) sum *= unit_of(listed);
                store(listed, row, sum);
            }
        }
        subgroupBarrier();
    }
    barrier();
}

void main() {
    const uint count = listed_tokens();
    for (uint first = gl_WorkGroupID.x * BLOCK_TOKENS; first < count; first += gl_NumWorkGroups.x * BLOCK_TOKENS)
        multiply_block(matrix_of(gl_WorkGroupID.z), gl_WorkGroupID.y * BLOCK_ROWS, first, count);
}

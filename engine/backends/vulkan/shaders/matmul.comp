#version 450
// The product for many tokens, in F32, on any device. A group of a block's rows and tokens at a time passes through
// shared memory, and each thread sums a patch of the result.
#include "common.glsl"
#include "product.glsl"

layout(constant_id = 2) const uint BLOCK_ROWS = 128;
layout(constant_id = 3) const uint BLOCK_TOKENS = 64;
const uint ACROSS = 16, DOWN = THREADS / ACROSS;  // threads, along rows and along tokens
const uint PATCH_ROWS = BLOCK_ROWS / ACROSS, PATCH_TOKENS = BLOCK_TOKENS / DOWN;

shared vec4 weight_quads[8 * BLOCK_ROWS];    // [quad][row]
shared vec4 input_quads[8 * BLOCK_TOKENS];  // [token][quad]

void multiply_block(Words tiles, uint first_row, uint first_token, uint count) {
    const uint across = THREAD % ACROSS, down = THREAD / ACROSS;
    float sums[PATCH_TOKENS * PATCH_ROWS];
    UNROLL for (uint index = 0; index < PATCH_TOKENS * PATCH_ROWS; index++) sums[index] = 0;

    for (uint group = 0; group < groups; group++) {
        for (uint row = THREAD; row < BLOCK_ROWS; row += THREADS) {
            const Group loaded = load_group(tiles, grid, groups, min(first_row + row, rows - 1), group);
            UNROLL for (uint quad = 0; quad < 8; quad++) weight_quads[quad * BLOCK_ROWS + row] = quad_values(loaded, quad);
        }
        for (uint index = THREAD; index < 8 * BLOCK_TOKENS; index += THREADS) {
            const uint token = listed_token(min(first_token + index / 8, count - 1));
            input_quads[index] = uintBitsToFloat(x.at[(input_of(token) * groups + group) * 8 + index % 8]);
        }
        barrier();
        [[dont_unroll]] for (uint quad = 0; quad < 8; quad++) {
            vec4 inputs[PATCH_TOKENS];
            UNROLL for (uint token = 0; token < PATCH_TOKENS; token++) inputs[token] = input_quads[(token * DOWN + down) * 8 + quad];
            UNROLL for (uint row = 0; row < PATCH_ROWS; row++) {
                const vec4 w = weight_quads[quad * BLOCK_ROWS + row * ACROSS + across];
                UNROLL for (uint token = 0; token < PATCH_TOKENS; token++) {
                    const vec4 v = inputs[token];
                    const uint index = token * PATCH_ROWS + row;
                    sums[index] = fma(w.w, v.w, fma(w.z, v.z, fma(w.y, v.y, fma(w.x, v.x, sums[index]))));
                }
            }
        }
        barrier();
    }

    UNROLL for (uint index = 0; index < PATCH_TOKENS * PATCH_ROWS; index++) {
        const uint token = first_token + index / PATCH_ROWS * DOWN + down, row = first_row + index % PATCH_ROWS * ACROSS + across;
        if (token < count && row < rows) store(listed_token(token), row, sums[index]);
    }
}

void main() {
    const uint count = listed_tokens();
    for (uint first = gl_WorkGroupID.x * BLOCK_TOKENS; first < count; first += gl_NumWorkGroups.x * BLOCK_TOKENS)
        multiply_block(matrix_of(gl_WorkGroupID.z), gl_WorkGroupID.y * BLOCK_ROWS, first, count);
}

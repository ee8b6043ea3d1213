#version 450
// StoreRows, PoolBlock and ConvolveRows of sparse_ops.py. Grid: (quads, rows).
#include "common.glsl"
#include "row_cache.glsl"

const uint STORE = 0, POOL = 1, CONVOLVE = 2;
layout(constant_id = 1) const uint FUNCTION = STORE;

layout(push_constant) uniform Arguments {
    RowCache cache;
    Rows rows;
    OutFloats4 values;  // the op's one buffer
    Floats4 weights;    // the bias, which may be null, or the taps
    uint quads, span;   // the latter is a block's tokens, or the dilation
};

// The softmax is a running one.
vec4 pooled(Row row, uint quad) {
    const uint length = row.position + 1, gates = cache.quads / 2;
    const bool overlaps = gates == 2 * quads;
    vec4 peak = vec4(-1e30), total = vec4(0), sum = vec4(0);
    for (uint token = length - (overlaps && length > span ? 2 : 1) * span; token < length; token++) {
        const uint column = overlaps && token >= length - span ? quads + quad : quad;
        const Place place = place_of(cache, row, token);
        const vec4 gate = IS_NULL(weights) ? vec4(0) : cached_quad(place, gates + column) + weights.at[token % span * gates + column];
        const vec4 higher = max(peak, gate), kept = exp(peak - higher), weight = exp(gate - higher);
        peak = higher, total = total * kept + weight, sum = sum * kept + weight * cached_quad(place, column);
    }
    return sum / total;
}

void main() {
    const Row row = rows.at[gl_WorkGroupID.y];
    const uint quad = gl_GlobalInvocationID.x, index = gl_WorkGroupID.y * quads_in_row(4 * quads) + quad, length = row.position + 1;
    if (row.position == UNUSED || quad >= (FUNCTION == STORE ? cache.quads : quads)) return;
    if (FUNCTION == STORE && length % cache.block == 0) {
        const Place place = place_of(cache, row, length / cache.block - 1);
        OutWords2(place.page).at[place.start + quad] = to_halves(values.at[index + quads - cache.quads]);
    }
    if (FUNCTION == POOL) values.at[index] = length % span == 0 ? pooled(row, quad) : vec4(0);
    if (FUNCTION == CONVOLVE) {
        const mat4 taps = transpose(mat4(weights.at[4 * quad], weights.at[4 * quad + 1], weights.at[4 * quad + 2], weights.at[4 * quad + 3]));
        vec4 sum = vec4(0);
        UNROLL for (uint age = 0; age < 4; age++)
            if (age * span < length) sum += taps[3 - age] * cached_quad(place_of(cache, row, row.position - age * span), quad);
        values.at[index] += silu(sum);
    }
}

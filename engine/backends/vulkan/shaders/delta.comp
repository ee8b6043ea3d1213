#version 450
// The gated delta rule. Grid: (blocks of a matrix's columns, value heads, sequences).
// A slot's matrices are [value head][4 keys][value]. A thread keeps a part of one column in registers for the whole
// step. Since q @ (M + outer(k, delta)) = q @ M + (q . k) * delta, the parts meet only once for each token.
#include "common.glsl"

layout(constant_id = 2) const uint HEAD_SIZE = 128;
layout(constant_id = 3) const bool IS_GROUPED = false;
layout(constant_id = 4) const bool HAS_KEPT = false;
const uint PARTS = 4, COLUMNS = THREADS / PARTS, HEAD_QUADS = HEAD_SIZE / 4, PART_QUADS = (HEAD_QUADS + PARTS - 1) / PARTS;

layout(push_constant) uniform Arguments {
    Rows rows;
    Words first_rows;
    Words2 slots;
    Floats4 convolved;
    Floats gates;  // b and a, within the op's input
    Floats decay, bias;
    Floats4 kept_of_keys;
    OutFloats result;
    uint key_heads, gate_stride;
    float epsilon;
};

// Even and odd tokens take turns, which saves a barrier.
shared vec4 products[2 * THREADS];  // k @ M, q @ M, k . k, q . q
shared float overlaps[2 * THREADS];  // q . k

void main() {
    const uint first_row = first_rows.at[gl_WorkGroupID.z];
    if (first_row == UNUSED) return;
    const Row first = rows.at[first_row];
    const uint head = gl_WorkGroupID.y, value_heads = gl_NumWorkGroups.y, channels = (2 * key_heads + value_heads) * HEAD_SIZE;
    const uint lane = THREAD % COLUMNS, part = THREAD / COLUMNS, column = min(gl_WorkGroupID.x * COLUMNS + lane, HEAD_SIZE - 1);
    const bool is_inside = gl_WorkGroupID.x * COLUMNS + lane < HEAD_SIZE;
    OutFloats4 slot = OutFloats4(slots.at[first.state]);
    const uint start = 3 * channels / 4 + head * HEAD_QUADS * HEAD_SIZE + column;
    const uint run = IS_GROUPED ? value_heads / key_heads : value_heads;  // so many heads have their b, then their a
    const uint key_head = IS_GROUPED ? head / run : head % key_heads, own_gate = head + head / run * run;

    vec4 matrix[PART_QUADS];
    UNROLL for (uint own = 0; own < PART_QUADS; own++) {
        const uint quad = part * PART_QUADS + own;
        matrix[own] = first.position > 0 && quad < HEAD_QUADS ? slot.at[start + quad * HEAD_SIZE] : vec4(0);
    }

    for (uint row = first_row; row <= first_row + first.after; row++) {
        const uint row_start = row * quads_in_row(channels), query = row_start + key_head * HEAD_QUADS;
        const float value = Floats(convolved).at[4 * row_start + (2 * key_heads + head) * HEAD_SIZE + column];
        const float beta = sigmoid(gates.at[row * gate_stride + own_gate]);
        const float kept = HAS_KEPT ? 1 : exp(decay.at[head] * softplus(gates.at[row * gate_stride + own_gate + run] + bias.at[head]));
        vec4 keys[PART_QUADS], sums = vec4(0);
        float overlap = 0;
        UNROLL for (uint own = 0; own < PART_QUADS; own++) {
            const uint quad = part * PART_QUADS + own;
            const bool is_real = HEAD_QUADS % PARTS == 0 || quad < HEAD_QUADS;
            const vec4 q = is_real ? convolved.at[query + quad] : vec4(0);
            const vec4 k = is_real ? convolved.at[query + key_heads * HEAD_QUADS + quad] : vec4(0);
            if (HAS_KEPT) matrix[own] *= kept_of_keys.at[row * quads_in_row(value_heads * HEAD_SIZE) + head * HEAD_QUADS + min(quad, HEAD_QUADS - 1)];
            sums += vec4(dot(k, matrix[own]), dot(q, matrix[own]), dot(k, k), dot(q, q));
            overlap += dot(q, k), keys[own] = k;
        }
        const uint turn = row % 2 * THREADS;
        products[turn + THREAD] = sums, overlaps[turn + THREAD] = overlap;
        barrier();
        sums = vec4(0), overlap = 0;
        UNROLL for (uint other = 0; other < PARTS; other++)
            sums += products[turn + other * COLUMNS + lane], overlap += overlaps[turn + other * COLUMNS + lane];

        const float key_scale = inversesqrt(sums.z + epsilon), query_scale = inversesqrt((sums.w + epsilon) * HEAD_SIZE);
        const float delta = key_scale * beta * (value - kept * key_scale * sums.x);
        UNROLL for (uint own = 0; own < PART_QUADS; own++) matrix[own] = kept * matrix[own] + delta * keys[own];
        if (part == 0 && is_inside)
            result.at[4 * row * quads_in_row(value_heads * HEAD_SIZE) + head * HEAD_SIZE + column] =
                query_scale * (kept * sums.y + overlap * delta);
    }

    UNROLL for (uint own = 0; own < PART_QUADS; own++) {
        const uint quad = part * PART_QUADS + own;
        if (is_inside && quad < HEAD_QUADS) slot.at[start + quad * HEAD_SIZE] = matrix[own];
    }
}

// Writes activations as F32, and also as the operand that the next matmul reads, which saves that a dispatch.
//   BYTES   per group, 32 int8 codes and then (scale, sum of the first 16 values, sum of the rest, unused)
//   HALVES  F16, each four in the order 0, 2, 1, 3, which is how weights unpack most cheaply
const uint FLOATS_ONLY = 0, BYTES = 1, HALVES = 2;
layout(constant_id = 1) const uint OPERAND = FLOATS_ONLY;

struct Sink {
    OutFloats4 floats;
    OutWords4 operand;
    uint width, quads;  // of a row; `quads` includes the padding
};

shared vec4 emitted[OPERAND == BYTES ? THREADS : 1];

void quantize_group(OutWords4 operand, uint group) {
    uvec4 sizes = uvec4(0);  // compared as words, so that a NaN wins
    UNROLL for (uint quad = 0; quad < 8; quad++) sizes = max(sizes, floatBitsToUint(emitted[THREAD + quad]) & 0x7fffffffu);
    const float scale = uintBitsToFloat(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w))) / 127;
    const float inverse = scale > 1e-30 ? 1 / scale : 0;
    vec2 sums;
    UNROLL for (uint side = 0; side < 2; side++) {
        uvec4 words;
        int sum = 0;
        UNROLL for (uint quad = 0; quad < 4; quad++) {
            const ivec4 codes = ivec4(roundEven(emitted[THREAD + 4 * side + quad] * inverse));
            const uvec4 bytes = (uvec4(codes) & 255u) << uvec4(0, 8, 16, 24);
            words[quad] = bytes.x | bytes.y | bytes.z | bytes.w;
            sum += codes.x + codes.y + codes.z + codes.w;
        }
        operand.at[3 * group + side] = words;
        sums[side] = scale * sum;
    }
    operand.at[3 * group + 2] = floatBitsToUint(vec4(scale, sums, 0));
}

// All threads call this together, with consecutive quads. What lies beyond the width becomes zero.
void emit(Sink sink, uint row, uint quad, vec4 values) {
    values = mix(vec4(0), values, lessThan(4 * quad + uvec4(0, 1, 2, 3), uvec4(sink.width)));
    const uint index = row * sink.quads + quad;
    const bool is_inside = quad < sink.quads;
    if (is_inside) sink.floats.at[index] = values;
    if (OPERAND == HALVES && is_inside) OutWords2(sink.operand).at[index] = to_halves(values.xzyw);
    if (OPERAND == BYTES) {
        emitted[THREAD] = values;
        barrier();
        if (is_inside && quad % 8 == 0) quantize_group(sink.operand, index / 8);
        barrier();
    }
}

// For grids of (quads of a row, rows): the quad to read, which for threads past the row's end is its last.
#define OWN_QUAD(sink) min(gl_GlobalInvocationID.x, ceil_div(sink.width, 4) - 1)
#define EMIT_OWN(sink, values) emit(sink, gl_WorkGroupID.y, gl_GlobalInvocationID.x, values)

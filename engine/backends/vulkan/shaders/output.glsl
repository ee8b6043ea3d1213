// Writes activations as F32, and also as the operand that the next matmul reads, which saves that a dispatch.
//   BYTES   per group, 32 int8 codes and then (scale, sum of the first 16 values, sum of the rest, unused)
//   HALVES  F16, each four in the order 0, 2, 1, 3, which is how weights unpack most cheaply.
//           A row that would overflow is divided by a power of two, its unit, which the product multiplies back
const uint FLOATS_ONLY = 0, BYTES = 1, HALVES = 2;
layout(constant_id = 1) const uint OPERAND = FLOATS_ONLY;

struct Output {
    OutFloats4 floats;
    OutWords4 operand;
    OutFloats units;  // [rows], with HALVES
    uint width, quads;  // of a row; `quads` includes the padding
};

shared vec4 emitted[OPERAND == BYTES ? THREADS : 1];
shared uint row_peak;
uint own_peak = 0;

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
void emit(Output target, uint row, uint quad, vec4 values) {
    values = mix(vec4(0), values, lessThan(4 * quad + uvec4(0, 1, 2, 3), uvec4(target.width)));
    const uint index = row * target.quads + quad;
    const bool is_inside = quad < target.quads;
    if (is_inside) target.floats.at[index] = values;
    if (OPERAND == HALVES && is_inside) {
        OutWords2(target.operand).at[index] = to_halves(values.xzyw);
        own_peak = max(own_peak, largest_size(values));
    }
    if (OPERAND == BYTES) {
        emitted[THREAD] = values;
        barrier();
        if (is_inside && quad % 8 == 0) quantize_group(target.operand, index / 8);
        barrier();
    }
}

// With HALVES a workgroup emits a whole row, each thread every THREADS-th quad, and then calls this.
void finish_row(Output target, uint row) {
    if (OPERAND != HALVES) return;
    if (THREAD == 0) row_peak = 0;
    barrier();
    if (own_peak >= floatBitsToUint(F16_OVERFLOW)) atomicMax(row_peak, own_peak, IN_WORKGROUP);
    barrier();
    const float unit = row_peak == 0 ? 1 : uintBitsToFloat((row_peak >> 23) - 14 << 23);  // the peak stays below 2^15
    if (THREAD == 0) target.units.at[row] = unit;
    for (uint quad = THREAD; row_peak != 0 && quad < target.quads; quad += THREADS)
        OutWords2(target.operand).at[row * target.quads + quad] = to_halves(target.floats.at[row * target.quads + quad].xzyw / unit);
}

// Emits compute(row, quad). The grid is (quads of a row, rows) or, with HALVES, (1, rows).
#define EMIT_ROWS(target, compute)                                                                         \
    const uint row = gl_WorkGroupID.y, last = ceil_div(target.width, 4) - 1;                               \
    if (OPERAND != HALVES) emit(target, row, gl_GlobalInvocationID.x, compute(row, min(gl_GlobalInvocationID.x, last))); \
    for (uint quad = THREAD; OPERAND == HALVES && quad < target.quads; quad += THREADS)                    \
        emit(target, row, quad, compute(row, min(quad, last)));                                            \
    finish_row(target, row)

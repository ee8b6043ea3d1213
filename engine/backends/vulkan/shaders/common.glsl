// Shaders bind nothing: their push constants hold device addresses, which these types give a meaning.
// Activations are F32, and each row is padded to a whole number of groups.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_KHR_memory_scope_semantics : require
#ifdef SUBGROUPS
#extension GL_KHR_shader_subgroup_arithmetic : require
#endif

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 256;
#define THREAD gl_LocalInvocationID.x
#define UNROLL [[unroll]]
#define IN_WORKGROUP gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed  // for atomics
#define ON_DEVICE gl_ScopeDevice, gl_StorageSemanticsNone, gl_SemanticsRelaxed

const uint GROUP = 32;  // values that are quantized together
const uint PAGE_TOKENS = 32;

#define POINTER(Name, type, bytes) \
    layout(buffer_reference, std430, buffer_reference_align = bytes) readonly buffer Name { type at[]; }
#define MUTABLE_POINTER(Name, type, bytes) \
    layout(buffer_reference, std430, buffer_reference_align = bytes) buffer Name { type at[]; }
#define IS_NULL(pointer) (uvec2(pointer) == uvec2(0))

POINTER(Words, uint, 4);
POINTER(Words2, uvec2, 8);  // also tables of addresses
POINTER(Words4, uvec4, 16);
POINTER(Floats, float, 4);
POINTER(Floats2, vec2, 8);
POINTER(Floats4, vec4, 16);
MUTABLE_POINTER(OutWords, uint, 4);
MUTABLE_POINTER(OutWords2, uvec2, 8);
MUTABLE_POINTER(OutWords4, uvec4, 16);
MUTABLE_POINTER(OutFloats, float, 4);
MUTABLE_POINTER(OutFloats4, vec4, 16);

// One row of a step, as gpu/step_buffer.py writes it.
struct Row {
    uint token, position;
    uint table;          // where its sequence's pages start in the block table
    uint state;          // its sequence's slot
    uint before, after;  // its sequence's other rows in this step
    uint adapter, token_type;
    uint time, y, x;     // its places, for M-RoPE
};
POINTER(Rows, Row, 4);
const uint UNUSED = 0xffffffffu;  // the position of a row, or the first row of a sequence, beyond the step's own

uint ceil_div(uint count, uint size) { return (count + size - 1) / size; }
uint quads_in_row(uint width) { return ceil_div(width, GROUP) * (GROUP / 4); }

const float F16_OVERFLOW = 65520;  // from here on, a value rounds to infinity

// Some drivers' packHalf2x16 truncates, so the value is rounded first, to infinity if it is too large. NaN stays.
uvec2 to_halves(vec4 x) {
    const uvec4 bits = floatBitsToUint(x), size = bits & 0x7fffffffu, rounded = size + 0xfffu + (size >> 13 & 1u) & ~0x1fffu;
    const uvec4 kept = mix(rounded, max(size, 0x7f800000u), greaterThanEqual(size, uvec4(0x477ff000u)));
    const vec4 exact = uintBitsToFloat(bits & 0x80000000u | kept);
    return uvec2(packHalf2x16(exact.xy), packHalf2x16(exact.zw));
}

// As words, which sort as the sizes do, with NaN on top.
uint largest_size(vec4 x) {
    const uvec4 sizes = floatBitsToUint(x) & 0x7fffffffu;
    return max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
}

bool fits_f16(vec4 x) { return largest_size(x) < floatBitsToUint(F16_OVERFLOW); }

vec4 from_halves(uvec2 halves) { return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)); }

// Words that sort as the floats do, NaN included.
uint to_ordered(float x) {
    const uint bits = floatBitsToUint(x);
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}
float from_ordered(uint word) { return uintBitsToFloat(word < 0x80000000u ? ~word : word & 0x7fffffffu); }

// Keeps NaN, which only its bits tell for certain: drivers turn a comparison of floats into `min`.
vec4 at_most(vec4 x, float most) { return mix(min(x, most), x, greaterThan(floatBitsToUint(x) & 0x7fffffffu, uvec4(0x7f800000u))); }

vec4 sigmoid(vec4 x) { return 1 / (1 + exp(at_most(-x, 80))); }
float sigmoid(float x) { return sigmoid(vec4(x)).x; }
vec4 silu(vec4 x) { return x * sigmoid(x); }
vec4 gelu(vec4 x) { return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)); }

vec4 squared_relu(vec4 x) {
    const vec4 positive = mix(x, vec4(0), lessThan(x, vec4(0)));  // keeps NaN
    return positive * positive;
}

float softplus(float x) {
    const float small = exp(-abs(x));
    return -at_most(vec4(-x), 0).x + (small < 0.03 ? small * (1 - small * (0.5 - small * (1. / 3 - small / 4))) : log(1 + small));
}

// What every shader begins with. See ../sources.py for how they are put together.
// Workgroup memory must be written before it is read: unlike a browser, wgpu does not zero it.
% if f16
enable f16;
% endif
% if subgroups and is_browser
enable subgroups;
% endif

const THREADS = {{ threads }}u;
const UNUSED = 0xffffffffu;
const LOWEST = -3e38f;

fn ceil_div(a: u32, b: u32) -> u32 { return (a + b - 1) / b; }

// The length of a row of activations, with its padding.
fn stride_of(width: u32) -> u32 { return ceil_div(width, 32) * 32; }

fn total_of(x: vec4f) -> f32 { return (x.x + x.y) + (x.z + x.w); }

// Four instructions, where `sum + dot(a, b)` takes five.
fn add_dot(sum: f32, a: vec4f, b: vec4f) -> f32 { return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum)))); }

// WGSL does not define a result that overflows, so these never raise e to a positive power.
fn sigmoid(x: f32) -> f32 {
    let small = exp(-abs(x));
    return select(small, 1.0, x >= 0) / (1 + small);
}

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    return max(x, 0) + select(log(1 + small), small * (1 - small * (0.5 - small / 3)), small < 0.01);
}

// Words that compare as their floats do.
fn to_ordered(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

fn from_ordered(word: u32) -> f32 { return bitcast<f32>(select(~word, word & 0x7fffffffu, word >= 0x80000000u)); }

// The bits of the largest size among four values. Unlike `max`, this keeps a NaN.
fn largest_bits(x: vec4f) -> u32 {
    let bits = bitcast<vec4u>(x) & vec4u(0x7fffffffu);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

fn from_halves(words: vec2u) -> vec4f { return vec4f(unpack2x16float(words.x), unpack2x16float(words.y)); }

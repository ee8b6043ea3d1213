// What the two shaders that fill the KV cache share.
% include "pages.wgsl"
% include "sum.wgsl"
var<storage, read> turns: array<vec4u>;  // each pair's revolutions a position, as a 64-bit fraction; and its axis
var<storage, read_write> cache: array<vec2u>;

const F16_OVERFLOW = 65520.0f;
const F16_NANS = vec2u(0x7e007e00u);

// (cosine, sine) of a pair's angle. It is worked out in whole numbers, since a float would lose the phase.
fn angle_of(pair: u32, position: u32) -> vec2f {
    let speed = turns[pair];
    let low = vec2u(speed.x & 0xffff, speed.x >> 16);
    let count = vec2u(position & 0xffff, position >> 16);
    let carry = low.y * count.y + ((low.x * count.y) >> 16) + ((low.y * count.x) >> 16);
    let angle = f32(bitcast<i32>(speed.y * position + carry)) * (6.283185307 / 4294967296.0);
    return vec2f(cos(angle), sin(angle)) * sizes.magnitude;
}

fn fits(x: vec4f, limit: f32) -> bool { return largest_bits(x) < bitcast<u32>(limit); }

fn to_halves(x: vec4f) -> vec2u { return vec2u(pack2x16float(x.xy), pack2x16float(x.zw)); }

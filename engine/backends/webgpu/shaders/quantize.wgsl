// Turns activations into the operand of packed dot products. Grid: (groups, rows).
// 32 values become three vectors: two of signed bytes, and (scale, sum, sum of the first 16, sum of the rest).
struct Sizes { groups: u32 }
var<uniform> sizes: Sizes;
var<storage, read> x: array<vec4f>;
var<storage, read_write> out: array<vec4u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    if (place.x >= sizes.groups) { return; }
    let group = place.y * sizes.groups + place.x;
    var bits = 0u;
% for quad in range(8)
    let x{{ quad }} = x[8 * group + {{ quad }}];
    bits = max(bits, largest_bits(x{{ quad }}));
% endfor
    let scale = bitcast<f32>(bits) / 127;
    let inverse = select(0.0, 1 / scale, scale > 1e-36);
    var sums = vec2f(0);
    var codes: array<vec4u, 2>;
% for quad in range(8)
    let rounded{{ quad }} = round(x{{ quad }} * inverse);
    sums[{{ quad // 4 }}] += total_of(rounded{{ quad }});
    codes[{{ quad // 4 }}][{{ quad % 4 }}] = pack4xI8(vec4i(rounded{{ quad }}));
% endfor
    out[3 * group] = codes[0];
    out[3 * group + 1] = codes[1];
    out[3 * group + 2] = bitcast<vec4u>(scale * vec4f(1, sums.x + sums.y, sums));
}

// Mamba-2's selective scan. Grid: (columns of the result, sequences).
// A slot's matrices are [4 keys][column]. A thread keeps one column in registers for the whole step.
struct Sizes {
    first_slot: u32, slots: u32, slot_quads: u32,
    first_rows: u32,
    key_heads: u32,
    heads: u32,
    value_size: u32,
    x_stride: u32,
}
var<uniform> sizes: Sizes;
% include "batch.wgsl"
var<storage, read> x: array<f32>;
var<storage, read> convolved: array<vec4f>;
var<storage, read> parameters: array<f32>;  // [decay, bias, skip][head]
var<storage, read_write> states: array<vec4f>;
var<storage, read_write> out: array<f32>;

const KEY_QUADS = {{ key_quads }}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    let first_row = batch[sizes.first_rows + place.y];
    let column = place.x;
    let width = sizes.heads * sizes.value_size;
    if (first_row == UNUSED || column >= width) { return; }
    let slot = row_word(first_row, STATE) - sizes.first_slot;
    if (slot >= sizes.slots) { return; }
    let head = column / sizes.value_size;
    let channels = width + 8 * sizes.key_heads * KEY_QUADS;
    let start = slot * sizes.slot_quads + 3 * channels / 4 + column;
% for quad in range(key_quads)
    var held{{ quad }} = select(vec4f(0), states[start + {{ quad }} * width], row_word(first_row, POSITION) > 0);
% endfor
    for (var row = first_row; row <= first_row + row_word(first_row, AFTER); row++) {
        let row_start = row * stride_of(channels) / 4;
        let key = row_start + width / 4 + head * sizes.key_heads / sizes.heads * KEY_QUADS;
        let value = convolved[row_start + column / 4][column % 4];
        let rate = softplus(x[row * sizes.x_stride + width + channels + head] + parameters[sizes.heads + head]);
        let kept = exp(parameters[head] * rate);
        var sums = vec4f(0);
% for quad in range(key_quads)
        held{{ quad }} = kept * held{{ quad }} + rate * value * convolved[key + {{ quad }}];
        sums += held{{ quad }} * convolved[key + sizes.key_heads * KEY_QUADS + {{ quad }}];
% endfor
        let z = x[row * sizes.x_stride + column];
        out[row * stride_of(width) + column] = (total_of(sums) + parameters[2 * sizes.heads + head] * value) * z * sigmoid(z);
    }
% for quad in range(key_quads)
    states[start + {{ quad }} * width] = held{{ quad }};
% endfor
}

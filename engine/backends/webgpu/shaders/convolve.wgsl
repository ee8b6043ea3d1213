// The causal convolution of DeltaNet and Mamba-2. Grid: (channels, rows).
// A slot starts with the last three inputs, as [3][channel].
struct Sizes { first_slot: u32, slots: u32, slot_quads: u32, channels: u32, x_stride: u32, x_start: u32, has_bias: u32 }
var<uniform> sizes: Sizes;
% include "batch.wgsl"
var<storage, read> x: array<f32>;
var<storage, read> taps: array<vec4f>;
var<storage, read> bias: array<f32>;
var<storage, read_write> states: array<f32>;
var<storage, read_write> convolved: array<f32>;

fn input_at(row: u32, channel: u32) -> f32 { return x[row * sizes.x_stride + sizes.x_start + channel]; }

fn three_up_to(row: u32, channel: u32) -> vec3f {
    return vec3f(input_at(row - 2, channel), input_at(row - 1, channel), input_at(row, channel));
}

fn convolve(row: u32, channel: u32, inputs: vec4f) {
    let sum = dot(taps[channel], inputs) + select(0.0, bias[channel], sizes.has_bias != 0);
    convolved[row * stride_of(sizes.channels) + channel] = sum * sigmoid(sum);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    let channel = place.x;
    let row = place.y;
    let slot = row_word(row, STATE) - sizes.first_slot;
    if (channel >= sizes.channels || row_word(row, POSITION) == UNUSED || slot >= sizes.slots) { return; }
    if (row_word(row, BEFORE) >= 3) { convolve(row, channel, vec4f(three_up_to(row - 1, channel), input_at(row, channel))); }
    if (row_word(row, BEFORE) > 0) { return; }

    // A sequence's first thread does all the rows that read the slot, and so may overwrite it.
    let history = 4 * slot * sizes.slot_quads + channel + vec3u(0, 1, 2) * sizes.channels;
    let last = row + row_word(row, AFTER);
    var past = vec3f(0);
    if (row_word(row, POSITION) > 0) { past = vec3f(states[history.x], states[history.y], states[history.z]); }
    for (var own = row; own <= min(last, row + 2); own++) {
        let inputs = vec4f(past, input_at(own, channel));
        convolve(own, channel, inputs);
        past = inputs.yzw;
    }
    if (last > row + 2) { past = three_up_to(last, channel); }
    states[history.x] = past.x;
    states[history.y] = past.y;
    states[history.z] = past.z;
}

// Norms runs of a row in place: see NormGroups in ops.py. Grid: (groups, rows). Sizes are in quads.
struct Sizes { stride: u32, start: u32, size: u32, weight_step: u32, has_weight: u32, has_bias: u32, epsilon: f32 }
var<uniform> sizes: Sizes;
% include "sum.wgsl"
var<storage, read> weight: array<vec4f>;
var<storage, read> bias: array<vec4f>;
var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let start = place.y * sizes.stride + sizes.start + place.x * sizes.size;
    var mean = 0.0;
    if (sizes.has_bias != 0) {
        for (var quad = thread; quad < sizes.size; quad += THREADS) { mean += total_of(out[start + quad]); }
        mean = workgroup_sum(thread, mean) / f32(4 * sizes.size);
    }
    var squares = 0.0;
    for (var quad = thread; quad < sizes.size; quad += THREADS) {
        squares += dot(out[start + quad] - mean, out[start + quad] - mean);
    }
    let scale = inverseSqrt(workgroup_sum(thread, squares) / f32(4 * sizes.size) + sizes.epsilon);
    for (var quad = thread; quad < sizes.size; quad += THREADS) {
        var values = (out[start + quad] - mean) * scale;
        if (sizes.has_weight != 0) { values *= weight[place.x * sizes.weight_step + quad]; }
        if (sizes.has_bias != 0) { values += bias[quad]; }
        out[start + quad] = values;
    }
}

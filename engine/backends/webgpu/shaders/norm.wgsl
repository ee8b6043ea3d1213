// The RMS norm of whole rows. Grid: (rows).
struct Sizes { width: u32, accumulate: u32, epsilon: f32, scale: f32 }
var<uniform> sizes: Sizes;
% include "sum.wgsl"
% set x = "out" if is_in_place else "x"
% if not is_in_place
var<storage, read> x: array<vec4f>;
% endif
var<storage, read> weight: array<vec4f>;
var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let quads = stride_of(sizes.width) / 4;
    let start = place.x * quads;
    var squares = 0.0;
    for (var first = thread; first < quads; first += {{ in_flight }} * THREADS) {
% for ahead in range(in_flight)
        let x{{ ahead }} = {{ x }}[start + min(first + {{ ahead }} * THREADS, quads - 1)];
        squares += select(0.0, dot(x{{ ahead }}, x{{ ahead }}), first + {{ ahead }} * THREADS < quads);
% endfor
    }
    let scale = inverseSqrt(workgroup_sum(thread, squares) / f32(sizes.width) + sizes.epsilon);
    for (var first = thread; first < quads; first += {{ in_flight }} * THREADS) {
% for ahead in range(in_flight)
        let quad{{ ahead }} = first + {{ ahead }} * THREADS;
        var normed{{ ahead }} = {{ x }}[start + min(quad{{ ahead }}, quads - 1)] * scale * weight[min(quad{{ ahead }}, quads - 1)];
% endfor
% for ahead in range(in_flight)
        if (quad{{ ahead }} < quads) {
            if (sizes.accumulate != 0) { normed{{ ahead }} += out[start + quad{{ ahead }}]; }
            // The padding stays zero, even in a row of NaN.
            let is_inside = 4 * quad{{ ahead }} + vec4u(0, 1, 2, 3) < vec4u(sizes.width);
            out[start + quad{{ ahead }}] = select(vec4f(0), normed{{ ahead }} * sizes.scale, is_inside);
        }
% endfor
    }
}

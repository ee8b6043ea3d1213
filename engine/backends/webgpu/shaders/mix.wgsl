// Adds up a row's experts, each times its weight. Grid: (quads, rows).
struct Sizes { quads: u32, used: u32, routes_stride: u32, has_shared: u32, accumulate: u32 }
var<uniform> sizes: Sizes;
var<storage, read> routes: array<f32>;
var<storage, read> results: array<vec4f>;
var<storage, read> shared_result: array<vec4f>;
var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    if (place.x >= sizes.quads) { return; }
    let route = place.y * sizes.routes_stride;
    let index = place.y * sizes.quads + place.x;
    var sum = vec4f(0);
    for (var rank = 0u; rank < sizes.used; rank++) {
        sum += routes[route + 2 * rank + 1] * results[(place.y * sizes.used + rank) * sizes.quads + place.x];
    }
    if (sizes.accumulate != 0) { sum += out[index]; }
    if (sizes.has_shared != 0) { sum += routes[route + 2 * sizes.used] * shared_result[index]; }
    out[index] = sum;
}

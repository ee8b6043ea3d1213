// Keeps the rows that need output: see Pooling in ops.py. Grid: (quads, outputs).
struct Sizes { quads: u32, output_rows: u32, starts_at_first: u32, ends_at_first: u32 }
var<uniform> sizes: Sizes;
% include "batch.wgsl"
var<storage, read> x: array<vec4f>;
var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    if (place.x >= sizes.quads || place.y >= batch[1]) { return; }
    let own = batch[sizes.output_rows + place.y];
    let first = own - sizes.starts_at_first * row_word(own, BEFORE);
    let last = own - sizes.ends_at_first * row_word(own, BEFORE);
    var sum = x[first * sizes.quads + place.x];
    for (var row = first + 1; row <= last; row++) { sum += x[row * sizes.quads + place.x]; }
    out[place.y * sizes.quads + place.x] = select(sum / f32(last + 1 - first), sum, last == first);
}

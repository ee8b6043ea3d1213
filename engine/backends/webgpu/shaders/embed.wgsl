// Looks up a row of a table, if it is among those that are bound. Grid: (groups, rows).
struct Sizes { groups: u32, first_row: u32, rows: u32, index_word: u32, scale: f32 }
var<uniform> sizes: Sizes;
% include "batch.wgsl"
% include "formats.wgsl"
var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    let row = row_word(place.y, sizes.index_word) - sizes.first_row;
    if (place.x >= sizes.groups || row >= sizes.rows) { return; }
    let values = values_of(unpack(fetch(row, place.x), place.x));
% for quad in range(8)
    out[8 * (place.y * sizes.groups + place.x) + {{ quad }}] = values[{{ quad }}] * sizes.scale;
% endfor
}

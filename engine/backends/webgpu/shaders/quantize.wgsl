// Packs activations whose writer has not done so. Grid: (groups, rows).
struct Sizes { groups: u32 }
var<uniform> sizes: Sizes;
% include "packing.wgsl"
var<storage, read> x: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    if (place.x >= sizes.groups) { return; }
    let group = place.y * sizes.groups + place.x;
    pack_group(group, array({% for quad in range(8) %}x[8 * group + {{ quad }}], {% endfor %}));
}

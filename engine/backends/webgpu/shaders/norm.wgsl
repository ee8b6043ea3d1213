// The RMS norm of whole rows. Grid: (rows). A thread takes a group of 32 at a time.
struct Sizes { width: u32, accumulate: u32, epsilon: f32, scale: f32 }
var<uniform> sizes: Sizes;
% include "sum.wgsl"
% if packs
% include "packing.wgsl"
% endif
% set x = "out" if is_in_place else "x"
% if not is_in_place
var<storage, read> x: array<vec4f>;
% endif
var<storage, read> weight: array<vec4f>;
var<storage, read_write> out: array<vec4f>;

fn group_of_x(group: u32) -> array<vec4f, 8> {
    return array({% for quad in range(8) %}{{ x }}[8 * group + {{ quad }}], {% endfor %});
}

fn weighted(values: array<vec4f, 8>, group: u32) -> array<vec4f, 8> {
    return array({% for quad in range(8) %}values[{{ quad }}] * weight[8 * group + {{ quad }}], {% endfor %});
}

fn squares_of(values: array<vec4f, 8>) -> f32 {
    return total_of(vec4f(0){% for quad in range(8) %} + values[{{ quad }}] * values[{{ quad }}]{% endfor %});
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let groups = ceil_div(sizes.width, 32);
    let start = place.x * groups;
    // Its first group stays in registers, and most rows have no more for it.
    let first = group_of_x(start + min(thread, groups - 1));
    var values = weighted(first, min(thread, groups - 1));
    var squares = select(0.0, squares_of(first), thread < groups);
    for (var group = thread + THREADS; group < groups; group += THREADS) { squares += squares_of(group_of_x(start + group)); }
    let scale = inverseSqrt(workgroup_sum(thread, squares) / f32(sizes.width) + sizes.epsilon);
    for (var group = thread; group < groups; group += THREADS) {
        if (group > thread) { values = weighted(group_of_x(start + group), group); }
        let at = 8 * (start + group);
% for quad in range(8)
        values[{{ quad }}] *= scale;
        if (sizes.accumulate != 0) { values[{{ quad }}] += out[at + {{ quad }}]; }
% endfor
        // The padding stays zero, even in a row of NaN.
        let columns = 32 * group + vec4u(0, 1, 2, 3);
% for quad in range(8)
        values[{{ quad }}] = select(vec4f(0), values[{{ quad }}] * sizes.scale, columns + {{ 4 * quad }} < vec4u(sizes.width));
        out[at + {{ quad }}] = values[{{ quad }}];
% endfor
% if packs
        pack_group(start + group, values);
% endif
    }
}

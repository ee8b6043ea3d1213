// Joins the parts that attend.wgsl leaves. Grid: (quads of all heads, rows).
struct Sizes { heads: u32, value_quads: u32, splits: u32, block_keys: u32, has_sink_logits: u32 }
var<uniform> sizes: Sizes;
% include "batch.wgsl"
% if packs
% include "packing.wgsl"
% endif
var<storage, read> parts: array<vec4f>;
var<storage, read> sink_logits: array<f32>;
var<storage, read_write> out: array<vec4f>;

// Stores a quad of the result, and returns it.
fn merge(place: vec2u) -> vec4f {
    let head = place.x / sizes.value_quads;
    let position = row_word(place.y, POSITION);
    if (head >= sizes.heads || position == UNUSED) { return vec4f(0); }
    let splits = min(sizes.splits, ceil_div(position + 1 + row_word(place.y, AFTER), sizes.block_keys));
    var peak = select(LOWEST, sink_logits[head], sizes.has_sink_logits != 0);
    var total = f32(sizes.has_sink_logits);
    var sum = vec4f(0);
    for (var first = 0u; first < splits; first += {{ in_flight }}) {
% for ahead in range(in_flight)
        let part{{ ahead }} = ((place.y * sizes.splits + min(first + {{ ahead }}, splits - 1)) * sizes.heads + head) * (sizes.value_quads + 1);
        let values{{ ahead }} = parts[part{{ ahead }} + place.x % sizes.value_quads];
        let summary{{ ahead }} = parts[part{{ ahead }} + sizes.value_quads];
% endfor
% for ahead in range(in_flight)
        {
            let raised = max(peak, summary{{ ahead }}.x);
            let fade = exp(peak - raised);
            let share = select(0.0, exp(summary{{ ahead }}.x - raised), first + {{ ahead }} < splits);
            peak = raised;
            total = total * fade + summary{{ ahead }}.y * share;
            sum = sum * fade + values{{ ahead }} * share;
        }
% endfor
    }
    out[place.y * stride_of(4 * sizes.heads * sizes.value_quads) / 4 + place.x] = sum / total;
    return sum / total;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let result = merge(vec2u(place.x * THREADS + thread, place.y));
% if packs
  % for lane in range(4)
    staged[4 * thread + {{ lane }}] = result[{{ lane }}];
  % endfor
    pack_staged(place, thread, 4, ceil_div(sizes.heads * sizes.value_quads, 8));
% endif
}

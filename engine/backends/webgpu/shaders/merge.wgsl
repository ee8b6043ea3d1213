// Joins the parts that attend.wgsl leaves. Grid: (quads of all heads, rows).
struct Sizes { heads: u32, value_quads: u32, splits: u32, block_keys: u32, has_sink_logits: u32 }
var<uniform> sizes: Sizes;
% include "batch.wgsl"
var<storage, read> parts: array<vec4f>;
var<storage, read> sink_logits: array<f32>;
var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    let head = place.x / sizes.value_quads;
    let position = row_word(place.y, POSITION);
    if (head >= sizes.heads || position == UNUSED) { return; }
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
}

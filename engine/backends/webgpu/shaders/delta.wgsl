// The gated delta rule. Grid: (blocks of a matrix's columns, value heads, sequences).
// A slot's matrices are [value head][4 keys][value]. A thread keeps a part of one column in registers for the whole
// step. Since q @ (M + outer(k, delta)) = q @ M + (q . k) * delta, the parts meet only once for each token.
struct Sizes {
    first_slot: u32, slots: u32, slot_quads: u32,
    first_rows: u32,
    key_heads: u32,
    is_grouped: u32,
    has_kept: u32,
    x_stride: u32,
    gates: u32,  // where b and a start in a row of x
    epsilon: f32,
}
var<uniform> sizes: Sizes;
% include "batch.wgsl"
% set part_quads = (size // 4 + 3) // 4
var<storage, read> x: array<f32>;
var<storage, read> convolved: array<vec4f>;
var<storage, read> parameters: array<f32>;  // each head's decay, and then each one's bias
var<storage, read> kept_of_keys: array<vec4f>;
var<storage, read_write> states: array<vec4f>;
var<storage, read_write> out: array<f32>;

const SIZE = {{ size }}u;
const QUADS = SIZE / 4;
const COLUMNS = THREADS / 4;

// Even and odd tokens take turns, which saves a barrier.
var<workgroup> products: array<vec4f, 2 * THREADS>;  // k @ M, q @ M, k . k, q . q
var<workgroup> overlaps: array<f32, 2 * THREADS>;  // q . k

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) place: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let first_row = batch[sizes.first_rows + place.z];
    if (first_row == UNUSED) { return; }
    let slot = row_word(first_row, STATE) - sizes.first_slot;
    if (slot >= sizes.slots) { return; }
    let head = place.y;
    let heads = grid.y;
    let channels = (2 * sizes.key_heads + heads) * SIZE;
    let lane = thread % COLUMNS;
    let first_quad = thread / COLUMNS * {{ part_quads }};
    let is_inside = place.x * COLUMNS + lane < SIZE;
    let column = min(place.x * COLUMNS + lane, SIZE - 1);
    let start = slot * sizes.slot_quads + 3 * channels / 4 + head * QUADS * SIZE + column;
    let run = select(heads, heads / sizes.key_heads, sizes.is_grouped != 0);  // so many heads have their b, then their a
    let key_head = select(head % sizes.key_heads, head / run, sizes.is_grouped != 0);
% for own in range(part_quads)
    let quad{{ own }} = min(first_quad + {{ own }}, QUADS - 1);
    let is_real{{ own }} = first_quad + {{ own }} < QUADS;
    var matrix{{ own }} = select(vec4f(0), states[start + quad{{ own }} * SIZE], row_word(first_row, POSITION) > 0);
% endfor

    for (var row = first_row; row <= first_row + row_word(first_row, AFTER); row++) {
        let row_start = row * stride_of(channels) / 4;
        let query = row_start + key_head * QUADS;
        let value = convolved[row_start + (2 * sizes.key_heads + head) * QUADS + column / 4][column % 4];
        let gate = row * sizes.x_stride + sizes.gates + head + head / run * run;
        let result = row * stride_of(heads * SIZE) + head * SIZE;
        var kept = 1.0;
        if (sizes.has_kept != 0) {
% for own in range(part_quads)
            matrix{{ own }} *= kept_of_keys[result / 4 + quad{{ own }}];
% endfor
        } else {
            kept = exp(parameters[head] * softplus(x[gate + run] + parameters[heads + head]));
        }
        var sums = vec4f(0);
        var overlap = 0.0;
% for own in range(part_quads)
        let q{{ own }} = select(vec4f(0), convolved[query + quad{{ own }}], is_real{{ own }});
        let k{{ own }} = select(vec4f(0), convolved[query + sizes.key_heads * QUADS + quad{{ own }}], is_real{{ own }});
        sums += vec4f(dot(k{{ own }}, matrix{{ own }}), dot(q{{ own }}, matrix{{ own }}), dot(k{{ own }}, k{{ own }}), dot(q{{ own }}, q{{ own }}));
        overlap += dot(q{{ own }}, k{{ own }});
% endfor
        let turn = row % 2 * THREADS;
        products[turn + thread] = sums;
        overlaps[turn + thread] = overlap;
        workgroupBarrier();
        sums = vec4f(0){% for part in range(4) %} + products[turn + {{ part }} * COLUMNS + lane]{% endfor %};
        overlap = 0.0{% for part in range(4) %} + overlaps[turn + {{ part }} * COLUMNS + lane]{% endfor %};

        let key_scale = inverseSqrt(sums.z + sizes.epsilon);
        let delta = key_scale * sigmoid(x[gate]) * (value - kept * key_scale * sums.x);
% for own in range(part_quads)
        matrix{{ own }} = kept * matrix{{ own }} + delta * k{{ own }};
% endfor
        if (thread < COLUMNS && is_inside) {
            out[result + column] = inverseSqrt((sums.w + sizes.epsilon) * f32(SIZE)) * (kept * sums.y + overlap * delta);
        }
    }

% for own in range(part_quads)
    if (is_inside && is_real{{ own }}) { states[start + quad{{ own }} * SIZE] = matrix{{ own }}; }
% endfor
}

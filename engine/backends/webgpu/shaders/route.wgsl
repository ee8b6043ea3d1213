// Chooses each row's experts: see Route in ops.py. Grid: (rows).
// Ranks are distinct even for NaN, so every choice is a real expert.
struct Sizes {
    experts: u32,
    used: u32,
    gates_shared: u32,
    score: u32,
    normalizes: u32,
    groups: u32,
    used_groups: u32,
    has_bias: u32,
    has_table: u32,
    scale: f32,
}
var<uniform> sizes: Sizes;
% include "batch.wgsl"
% include "sum.wgsl"
var<storage, read> scores: array<f32>;
var<storage, read> bias: array<f32>;
var<storage, read> table: array<f32>;
var<storage, read_write> routes: array<f32>;

// ops.Score
const SOFTMAX = 0u;
const SIGMOID = 1u;

var<workgroup> merits: array<u32, {{ most_experts }}>;  // ordered
var<workgroup> group_merits: array<u32, 32>;
var<workgroup> peak: atomic<u32>;
var<workgroup> shares: array<f32, 32>;

fn p_of(score: f32, top: f32, total: f32) -> f32 {
    if (sizes.score == SOFTMAX) { return exp(score - top) / total; }
    return select(sqrt(softplus(score)), sigmoid(score), sizes.score == SIGMOID);
}

// A thread takes a group, and gives its experts the lowest merit unless it is among the best.
fn drop_groups(thread: u32) {
    let size = sizes.experts / sizes.groups;
    let end = select(0, (thread + 1) * size, thread < sizes.groups);
    var best = 0u;
    var second = 0u;
    for (var expert = thread * size; expert < end; expert++) {
        second = max(second, min(best, merits[expert]));
        best = max(best, merits[expert]);
    }
    let own = select(best, to_ordered(from_ordered(best) + from_ordered(second)), sizes.has_bias != 0);
    if (thread < sizes.groups) { group_merits[thread] = own; }
    workgroupBarrier();
    var rank = 0u;
    for (var group = 0u; group < sizes.groups; group++) {
        rank += u32(group_merits[group] > own || (group_merits[group] == own && group < thread));
    }
    for (var expert = thread * size; expert < end && rank >= sizes.used_groups; expert++) { merits[expert] = 0u; }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = place.x * stride_of(sizes.experts + sizes.gates_shared);
    let out = place.x * stride_of(2 * sizes.used + sizes.gates_shared);
    if (thread == 0) { atomicStore(&peak, 0u); }
    workgroupBarrier();
    for (var expert = thread; expert < sizes.experts; expert += THREADS) { atomicMax(&peak, to_ordered(scores[first + expert])); }
    workgroupBarrier();
    let top = from_ordered(atomicLoad(&peak));
    var own_total = 0.0;
    for (var expert = thread; expert < sizes.experts; expert += THREADS) { own_total += exp(scores[first + expert] - top); }
    let total = workgroup_sum(thread, own_total);

    for (var expert = thread; expert < sizes.experts; expert += THREADS) {
        var merit = scores[first + expert];
        if (sizes.has_table != 0) {  // how often it names the expert for this row's token
            merit = 0.0;
            let listed = row_word(place.x, TOKEN) * sizes.used;
            for (var rank = 0u; rank < sizes.used; rank++) { merit += f32(table[listed + rank] == f32(expert)); }
        } else if (sizes.has_bias != 0) {
            merit = p_of(merit, top, total) + bias[expert];
        }
        merits[expert] = to_ordered(merit);
    }
    workgroupBarrier();
    if (sizes.groups > 1) { drop_groups(thread); }

    for (var expert = thread; expert < sizes.experts; expert += THREADS) {
        let own = merits[expert];
        var rank = 0u;
        for (var other = 0u; other < sizes.experts && rank < sizes.used; other++) {
            rank += u32(merits[other] > own || (merits[other] == own && other < expert));
        }
        if (rank < sizes.used) {
            routes[out + 2 * rank] = f32(expert);
            shares[rank] = p_of(scores[first + expert], top, total) * select(1.0, from_ordered(own), sizes.has_table != 0);
        }
    }
    workgroupBarrier();
    if (thread >= sizes.used) { return; }
    var sum = 1e-20;
    for (var rank = 0u; rank < sizes.used; rank++) { sum += shares[rank]; }
    routes[out + 2 * thread + 1] = sizes.scale * shares[thread] / select(1.0, sum, sizes.normalizes != 0);
    if (sizes.gates_shared != 0 && thread == 0) { routes[out + 2 * sizes.used] = sigmoid(scores[first + sizes.experts]); }
}

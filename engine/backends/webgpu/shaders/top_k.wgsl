// Each row's best logits, in the layout of sampling/top_k.py. Grid: (rows).
//
// Each thread finds the maximum of its part of the row. The LEAST-th best of those bounds the list from below: at least
// LEAST logits reach it, and seldom many more. Values are compared as ordered words, in which a NaN is the largest.
struct Sizes { width: u32 }
var<uniform> sizes: Sizes;
var<storage, read> logits: array<vec4f>;
var<storage, read_write> table: array<u32>;

const LEAST = {{ least }}u;
const MOST = {{ most }}u;

var<workgroup> peaks: array<u32, THREADS>;
var<workgroup> listed: array<vec2u, MOST>;  // (value, token)
var<workgroup> bound: u32;
var<workgroup> count: atomic<u32>;

fn quad_at(row: u32, quad: u32) -> vec4u {
    let quads = stride_of(sizes.width) / 4;
    let x = logits[row * quads + min(quad, quads - 1)];
    let ordered = vec4u(to_ordered(x.x), to_ordered(x.y), to_ordered(x.z), to_ordered(x.w));
    let marked = select(ordered, vec4u(UNUSED), (bitcast<vec4u>(x) & vec4u(0x7fffffffu)) > vec4u(0x7f800000u));
    return select(vec4u(0), marked, 4 * quad + vec4u(0, 1, 2, 3) < vec4u(sizes.width));
}

fn largest(four: vec4u) -> u32 { return max(max(four.x, four.y), max(four.z, four.w)); }

fn list_from(quad: u32, values: vec4u, least: u32) {
    if (largest(values) < least) { return; }
    for (var lane = 0u; lane < 4; lane++) {
        if (values[lane] >= least) {
            let at = atomicAdd(&count, 1u);
            if (at < MOST) { listed[at] = vec2u(values[lane], 4 * quad + lane); }
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    if (thread == 0) { atomicStore(&count, 0u); }
    workgroupBarrier();
    var four = vec4u(0);
    for (var first = thread; 4 * first < sizes.width; first += {{ in_flight }} * THREADS) {
% for ahead in range(in_flight)
        four = max(four, quad_at(place.x, first + {{ ahead }} * THREADS));
% endfor
    }
    let peak = largest(four);
    peaks[thread] = peak;
    if (peak > to_ordered(-LOWEST)) { atomicAdd(&count, MOST + 1); }  // the host must see a NaN
    workgroupBarrier();
    var rank = 0u;
    for (var other = 0u; other < THREADS; other++) {
        rank += u32((peaks[other] > peak) | ((peaks[other] == peak) & (other < thread)));
    }
    if (rank == LEAST - 1) { bound = max(peak, 1); }
    workgroupBarrier();
    let least = bound;
    for (var first = thread; peak >= least && 4 * first < sizes.width; first += {{ in_flight }} * THREADS) {
% for ahead in range(in_flight)
        let values{{ ahead }} = quad_at(place.x, first + {{ ahead }} * THREADS);
% endfor
% for ahead in range(in_flight)
        list_from(first + {{ ahead }} * THREADS, values{{ ahead }}, least);
% endfor
    }
    workgroupBarrier();
    let total = select(0, atomicLoad(&count), atomicLoad(&count) <= MOST);
    let start = place.x * 2 * (1 + MOST);
    if (thread == 0) { table[start] = total; }
    if (thread >= total) { return; }
    let own = listed[thread];
    rank = 0u;
    for (var other = 0u; other < total; other++) {
        rank += u32((listed[other].x > own.x) | ((listed[other].x == own.x) & (listed[other].y < own.y)));
    }
    table[start + 1 + rank] = own.y;
    table[start + 2 + MOST + rank] = bitcast<u32>(from_ordered(own.x));
}

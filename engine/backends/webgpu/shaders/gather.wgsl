// Lists the tokens of each expert: their count, and then up to `rows` of them in any order. Grid: (experts).
struct Sizes { rows: u32, count_word: u32, used: u32, routes_stride: u32 }
var<uniform> sizes: Sizes;
% include "batch.wgsl"
var<storage, read> routes: array<f32>;
var<storage, read_write> lists: array<u32>;

var<workgroup> count: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    if (thread == 0) { atomicStore(&count, 0u); }
    workgroupBarrier();
    let list = place.x * (sizes.rows + 1);
    for (var token = thread; token < batch[sizes.count_word] * sizes.used; token += THREADS) {
        if (u32(routes[token / sizes.used * sizes.routes_stride + token % sizes.used * 2]) == place.x) {
            lists[list + 1 + atomicAdd(&count, 1u)] = token;
        }
    }
    workgroupBarrier();
    if (thread == 0) { lists[list] = atomicLoad(&count); }
}

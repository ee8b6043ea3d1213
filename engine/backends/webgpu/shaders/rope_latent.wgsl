// See RopeAndCacheLatent in ops.py. Grid: (the key and then each head of queries, rows). Sizes are in quads.
struct Sizes {
    block_table: u32, tables: u32, first_page: u32, pages: u32, page_quads: u32, kv_heads: u32, head_quads: u32,
    heads: u32,
    latent: u32,
    plain_quads: u32,
    magnitude: f32,
    epsilon: f32,
}
var<uniform> sizes: Sizes;
% include "turning.wgsl"
var<storage, read> queries: array<vec4f>;
var<storage, read> compressed: array<vec4f>;
var<storage, read> norm: array<vec4f>;
var<storage, read_write> plain: array<vec4f>;
var<storage, read_write> out: array<vec4f>;

fn rotated(x: vec4f, quad: u32, position: u32) -> vec4f {
    let angles = vec4f(angle_of(2 * quad, position), angle_of(2 * quad + 1, position));
    return x * angles.xxzz + vec4f(-x.y, x.x, -x.w, x.z) * angles.yyww;
}

fn head_start(row: u32, head: u32, quads: u32) -> u32 { return row * stride_of(4 * sizes.heads * quads) / 4 + head * quads; }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = place.y;
    let position = row_word(row, POSITION);
    if (position == UNUSED) { return; }
    if (place.x > 0) {
        let head = place.x - 1;
        let quads = sizes.plain_quads + sizes.head_quads - sizes.latent;
        for (var quad = thread; quad < quads; quad += THREADS) {
            let x = queries[head_start(row, head, quads) + quad];
            if (quad < sizes.plain_quads) {
                plain[head_start(row, head, sizes.plain_quads) + quad] = x;
            } else {
                let turned = quad - sizes.plain_quads;
                out[head_start(row, head, sizes.head_quads) + sizes.latent + turned] = rotated(x, turned, position);
            }
        }
        return;
    }
    let page = page_of(row, position);
    if (page == UNUSED) { return; }
    let start = row * stride_of(4 * sizes.head_quads) / 4;
    var squares = 0.0;
    for (var quad = thread; quad < sizes.latent; quad += THREADS) {
        squares += dot(compressed[start + quad], compressed[start + quad]);
    }
    let scale = inverseSqrt(workgroup_sum(thread, squares) / f32(4 * sizes.latent) + sizes.epsilon);
    for (var quad = thread; quad < sizes.head_quads; quad += THREADS) {
        var x = compressed[start + quad];
        if (quad < sizes.latent) { x *= scale * norm[quad]; } else { x = rotated(x, quad - sizes.latent, position); }
        cache[page + latent_at(position) + quad] = select(F16_NANS, to_halves(x), fits(x, F16_OVERFLOW));
    }
}

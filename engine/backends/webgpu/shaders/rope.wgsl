// Norms and rotates a head, and stores it if it is a key or a value. Grid: (heads of Q, K and V, rows).
struct Sizes {
    block_table: u32, tables: u32, first_page: u32, pages: u32, page_quads: u32, kv_heads: u32, head_quads: u32,
    heads: u32,
    first_head: u32,
    stride: u32,
    pairs: u32,
    half_split: u32,
    has_axes: u32,
    norms_queries: u32,
    norms_keys: u32,
    norms_values: u32,
    original_context: u32,
    magnitude: f32,
    epsilon: f32,
    temperature: f32,
}
var<uniform> sizes: Sizes;
% include "turning.wgsl"
var<storage, read> query_norm: array<vec4f>;
var<storage, read> key_norm: array<vec4f>;
var<storage, read_write> qkv: array<vec4f>;

var<workgroup> unrotated: array<f32, 4 * THREADS>;

fn rotated(row: u32, dimension: u32) -> f32 {
    if (dimension >= 2 * sizes.pairs) { return unrotated[dimension]; }
    let is_split = sizes.half_split != 0;
    let pair = select(dimension / 2, dimension % sizes.pairs, is_split);
    let gap = select(1, sizes.pairs, is_split);
    let is_second = select(dimension % 2 == 1, dimension >= sizes.pairs, is_split);
    let angle = angle_of(pair, row_word(row, select(POSITION, PLACES + turns[pair].z, sizes.has_axes != 0)));
    let partner = unrotated[select(dimension + gap, dimension - gap, is_second)];
    return unrotated[dimension] * angle.x + select(-partner, partner, is_second) * angle.y;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) quad: u32) {
    let row = place.y;
    let position = row_word(row, POSITION);
    if (position == UNUSED) { return; }
    let head = sizes.first_head + place.x;
    let is_query = head < sizes.heads;
    let is_value = head >= sizes.heads + sizes.kv_heads;
    let is_inside = quad < sizes.head_quads;
    let index = row * sizes.stride + head * sizes.head_quads + quad;
    var values = vec4f(0);
    if (is_inside) { values = qkv[index]; }
    let scale = inverseSqrt(workgroup_sum(quad, dot(values, values)) / f32(4 * sizes.head_quads) + sizes.epsilon);
    if (is_value) {
        if (sizes.norms_values != 0) { values *= scale; }
    } else if (is_query) {
        if (sizes.norms_queries != 0) { values *= scale * query_norm[quad]; }
        values *= 1 + sizes.temperature * log(f32(1 + position / sizes.original_context));
    } else if (sizes.norms_keys != 0) {
        values *= scale * key_norm[quad];
    }
% for lane in range(4)
    unrotated[4 * quad + {{ lane }}] = values[{{ lane }}];
% endfor
    workgroupBarrier();
    if (!is_inside) { return; }
    if (!is_value) { values = vec4f({% for lane in range(4) %}rotated(row, 4 * quad + {{ lane }}), {% endfor %}); }
    if (is_query) {
        qkv[index] = values;
        return;
    }
    let page = page_of(row, position);
    if (page == UNUSED) { return; }
    // A key or a value beyond F16 makes the key NaN, which is reported. The value must stay finite, since the queries
    // that do not see it multiply it by zero.
    let kv_head = (head - sizes.heads) % sizes.kv_heads;
    if (is_value) {
        cache[page + value_at(kv_head, position) + quad] = select(vec2u(0), to_halves(values), fits(values, F16_OVERFLOW));
    } else {
        let limit = select(F16_OVERFLOW, 1e17, sizes.norms_values != 0);  // the norm's sum of squares must not overflow
        let is_sound = fits(values, F16_OVERFLOW) && fits(qkv[index + sizes.kv_heads * sizes.head_quads], limit);
        cache[page + key_at(kv_head, position, quad)] = select(F16_NANS, to_halves(values), is_sound);
    }
}

// Attention of a tile of queries, over every `splits`-th block of THREADS keys. Grid: (KV heads, splits, query tiles).
//
// For each block, a thread first scores one key for all queries, and then adds one quad of a slice of the values to all
// results. These go to `parts` for merge.wgsl, as [row][split][head]: the quads, and then (peak, total weight).
// Where the pages lie in several buffers, each dispatch goes on from the parts of the one before.
struct Sizes {
    block_table: u32, tables: u32, first_page: u32, pages: u32, page_quads: u32, kv_heads: u32, head_quads: u32,
    heads: u32,
    stride: u32,
    query_tiles: u32,
    window: u32,
    ahead: u32,
    ahead_only_in_images: u32,
    scale: f32,
}
var<uniform> sizes: Sizes;
% include "pages.wgsl"
% set fours = queries // 4
var<storage, read> cache: array<{{ "vec4h" if f16 else "vec2u" }}>;
var<storage, read> qkv: array<vec4f>;
var<storage, read_write> parts: array<vec4f>;

const QUERIES = {{ queries }}u;
const HEAD_QUADS = {{ head_quads }}u;
const VALUE_QUADS = {{ value_quads }}u;
const SLICE_KEYS = {{ slice_keys }}u;  // the power of two from VALUE_QUADS on, and so the threads of a slice too

var<workgroup> shared_queries: array<vec4f, QUERIES * HEAD_QUADS>;
var<workgroup> peaks: array<atomic<u32>, QUERIES>;  // ordered
var<workgroup> weights: array<vec4f, {{ fours }} * THREADS>;  // [four queries][key]
var<workgroup> value_starts: array<u32, THREADS>;  // of each key of the block
var<workgroup> slice_totals: array<f32, THREADS / SLICE_KEYS>;

fn cached(index: u32) -> vec4f { return {{ "vec4f" if f16 else "from_halves" }}(cache[index]); }

fn raise_peak(query: u32, score: f32, peak: f32) {
% if subgroups
    let is_best = score == subgroupMax(score);
    if (is_best && score > peak) { atomicMax(&peaks[query], to_ordered(score)); }
% else
    if (score > peak) { atomicMax(&peaks[query], to_ordered(score)); }
% endif
}

fn four_peaks(first: u32) -> vec4f {
    return vec4f({% for lane in range(4) %}from_ordered(atomicLoad(&peaks[first + {{ lane }}])), {% endfor %});
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) place: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    if (place.z >= batch[sizes.query_tiles]) { return; }
    let tile = sizes.query_tiles + 4 + 4 * place.z;
    let first_row = batch[tile];
    let first_query = batch[tile + 1];
    let last_query = min(first_query + QUERIES, batch[tile + 2]) - 1;
    let group = sizes.heads / sizes.kv_heads;
    let first_position = row_word(first_row, POSITION);
    let length = first_position + 1 + row_word(first_row, AFTER);
    if (place.y * THREADS >= length) { return; }
    let ahead = select(sizes.ahead, 0, sizes.ahead_only_in_images != 0 && row_word(first_row, TOKEN_TYPE) == 0);
    let begin = max(first_position + first_query / group + 1, sizes.window) - sizes.window;
    let end = min(length, first_position + last_query / group + 1 + ahead);
    let quad = min(thread % SLICE_KEYS, VALUE_QUADS - 1);
    let slice = thread / SLICE_KEYS;

    for (var index = thread; index < QUERIES * HEAD_QUADS; index += THREADS) {
        let query = min(first_query + index / HEAD_QUADS, last_query);
        let start = (first_row + query / group) * sizes.stride + (place.x * group + query % group) * HEAD_QUADS;
        shared_queries[index] = qkv[start + index % HEAD_QUADS] * sizes.scale;
    }
    var results: array<vec4f, QUERIES>;
% for four in range(fours)
    let queries{{ four }} = min(first_query + {{ 4 * four }} + vec4u(0, 1, 2, 3), vec4u(last_query));
    let positions{{ four }} = first_position + queries{{ four }} / group;
    let heads{{ four }} = ((first_row + queries{{ four }} / group) * grid.y + place.y) * sizes.heads + place.x * group;
    let parts{{ four }} = (heads{{ four }} + queries{{ four }} % group) * (VALUE_QUADS + 1);
    var peak{{ four }} = vec4f(LOWEST);
    var total{{ four }} = vec4f(0);
% endfor
% for query in range(queries)
  % set four, lane = query // 4, query % 4
  % if goes_on
    peak{{ four }}[{{ lane }}] = parts[parts{{ four }}[{{ lane }}] + VALUE_QUADS].x;
    if (slice == 0) {
        total{{ four }}[{{ lane }}] = parts[parts{{ four }}[{{ lane }}] + VALUE_QUADS].y;
        results[{{ query }}] = parts[parts{{ four }}[{{ lane }}] + quad];
    }
  % endif
    if (thread == 0) { atomicStore(&peaks[{{ query }}], to_ordered(peak{{ four }}[{{ lane }}])); }
% endfor
% if goes_on
    storageBarrier();
% endif
    workgroupBarrier();

    let first_block = begin / THREADS + (place.y + grid.y - begin / THREADS % grid.y) % grid.y;
    for (var first = first_block * THREADS; first < end; first += grid.y * THREADS) {
        let key = first + thread;
        var page = UNUSED;
        if (key >= begin && key < end) { page = page_of(first_row, key); }
        var scores = array<vec4f, {{ fours }}>();
        if (page != UNUSED) {
            let start = page + {{ "latent_at(key)" if is_latent else "key_at(place.x, key, 0)" }};
            for (var at = 0u; at < HEAD_QUADS; at += {{ keys_in_flight }}) {
% for ahead in range(keys_in_flight)
                let key{{ ahead }} = cached(start + (at + {{ ahead }}){{ "" if is_latent else " * PAGE_TOKENS" }});
% endfor
% for ahead in range(keys_in_flight)
  % for query in range(queries)
    % set score = "scores[%d][%d]" % (query // 4, query % 4)
                {{ score }} = add_dot({{ score }}, key{{ ahead }}, shared_queries[at + {{ query * head_quads + ahead }}]);
  % endfor
% endfor
            }
        }
% for four in range(fours)
        let is_near{{ four }} = (vec4u(key) <= positions{{ four }} + ahead) & (vec4u(key + sizes.window) > positions{{ four }});
        let is_seen{{ four }} = is_near{{ four }} & vec4<bool>(page != UNUSED);
        scores[{{ four }}] = select(vec4f(LOWEST), scores[{{ four }}], is_seen{{ four }});
  % for lane in range(4)
        raise_peak({{ 4 * four + lane }}u, scores[{{ four }}][{{ lane }}], peak{{ four }}[{{ lane }}]);
  % endfor
% endfor
        workgroupBarrier();
        value_starts[thread] = select(page + {{ "latent_at(key)" if is_latent else "value_at(place.x, key)" }}, UNUSED, page == UNUSED);
% for four in range(fours)
        {
            let raised = four_peaks({{ 4 * four }}u);
            let fade = exp(peak{{ four }} - raised);
            peak{{ four }} = raised;
            weights[{{ four }} * THREADS + thread] = select(vec4f(0), exp(scores[{{ four }}] - raised), is_seen{{ four }});
            total{{ four }} *= fade;
  % for lane in range(4)
            results[{{ 4 * four + lane }}] *= fade[{{ lane }}];
  % endfor
        }
% endfor
        workgroupBarrier();
        for (var at = slice * SLICE_KEYS; at < min((slice + 1) * SLICE_KEYS, end - first); at += {{ values_in_flight }}) {
% for ahead in range(values_in_flight)
            let start{{ ahead }} = value_starts[at + {{ ahead }}];
            let value{{ ahead }} = select(cached(select(start{{ ahead }}, 0, start{{ ahead }} == UNUSED) + quad), vec4f(0), start{{ ahead }} == UNUSED);
% endfor
% for ahead in range(values_in_flight)
  % for four in range(fours)
            {
                let weight = weights[{{ four }} * THREADS + at + {{ ahead }}];
                total{{ four }} += weight;
    % for lane in range(4)
                results[{{ 4 * four + lane }}] += weight[{{ lane }}] * value{{ ahead }};
    % endfor
            }
  % endfor
% endfor
        }
    }

    // The slices meet in `weights`, for one query after another.
% for query in range(queries)
  % set four, lane = query // 4, query % 4
    workgroupBarrier();
    weights[thread] = results[{{ query }}];
    if (thread % SLICE_KEYS == 0) { slice_totals[slice] = total{{ four }}[{{ lane }}]; }
    workgroupBarrier();
    if (thread < VALUE_QUADS && first_query + {{ query }} <= last_query) {
        let part = parts{{ four }}[{{ lane }}];
        parts[part + thread] = vec4f(0){% for slice in range(threads // slice_keys) %} + weights[{{ slice * slice_keys }} + thread]{% endfor %};
        let total = 0.0{% for slice in range(threads // slice_keys) %} + slice_totals[{{ slice }}]{% endfor %};
        if (thread == 0) { parts[part + VALUE_QUADS] = vec4f(peak{{ four }}[{{ lane }}], total, 0, 0); }
    }
% endfor
}

// The product for many tokens. Grid: (blocks of tokens, blocks of rows, experts).
// One group of a block's rows and tokens at a time passes through workgroup memory, while the next is being fetched.
// A thread sums a patch of the block: every ACROSS-th row of every DOWN-th token.
% include "product.wgsl"
% set vectors = 3 if is_packed else 8
% set is_half = f16 and tiling.format.name == "F16"
var<storage, read> lists: array<u32>;  // from gather.wgsl

const ROWS = {{ block_rows }}u;
const TOKENS = {{ block_tokens }}u;
const ACROSS = ROWS / {{ patch_rows }};
const DOWN = TOKENS / {{ patch_tokens }};

// [vector][row] and [vector][token]
var<workgroup> weights: array<{{ "vec4u" if is_packed else "vec4h" if is_half else "vec4f" }}, {{ vectors }} * ROWS>;
var<workgroup> inputs: array<vec4u, {{ vectors }} * TOKENS>;

fn listed_token(list: u32, index: u32) -> u32 {
    if (sizes.used == 0) { return index; }
    return lists[list + 1 + index];
}

fn share_weights(row: u32, group: Group) {
% if is_packed
  % for side in range(2)
    weights[{{ side }} * ROWS + row] = vec4u({% for word in range(4) %}group.words[{{ 4 * side + word }}], {% endfor %});
  % endfor
    weights[2 * ROWS + row] = bitcast<vec4u>(vec4f(group.scale.x, group.offset.x, group.scale.y, group.offset.y));
% else
    let values = values_of(group);
  % for quad in range(8)
    weights[{{ quad }} * ROWS + row] = {{ "vec4h" if is_half else "vec4f" }}(values[{{ quad }}]);
  % endfor
% endif
}

% if is_packed
fn shared_group(row: u32) -> Group {
    let first = weights[row];
    let second = weights[ROWS + row];
    let factors = bitcast<vec4f>(weights[2 * ROWS + row]);
    return Group(array(first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w), factors.xz, factors.yw);
}
% endif

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) place: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let list = (sizes.first_expert + place.z) * (sizes.tokens + 1);
    var count = sizes.tokens;
    if (sizes.used != 0) { count = lists[list]; }
    let across = thread % ACROSS;
    let down = thread / ACROSS % DOWN;  // the remainder lets a driver drop the checks of indices
    // The first threads fetch a row each, and the last a token each.
    let own_row = place.z * sizes.rows + min(place.y * ROWS + thread, sizes.rows - 1);
    let own_token = THREADS - 1 - thread;

    for (var first = place.x * TOKENS; first < count; first += grid.x * TOKENS) {
        let input = input_of(listed_token(list, min(first + own_token, count - 1)));
        var sums: array<array<f32, {{ patch_rows }}>, {{ patch_tokens }}>;
% for token in range(patch_tokens)
        sums[{{ token }}] = array<f32, {{ patch_rows }}>();
% endfor
        var stored = fetch(own_row, 0);
% for vector in range(vectors)
        var fetched{{ vector }} = x[input + {{ vector }}];
% endfor
        for (var group = 0u; group < sizes.groups; group++) {
            let next = min(group + 1, sizes.groups - 1);
            workgroupBarrier();
            if (thread < ROWS) {
                share_weights(thread, unpack(stored, group));
                stored = fetch(own_row, next);
            }
            if (own_token < TOKENS) {
% for vector in range(vectors)
                inputs[{{ vector }} * TOKENS + own_token] = fetched{{ vector }};
                fetched{{ vector }} = x[input + {{ vectors }} * next + {{ vector }}];
% endfor
            }
            workgroupBarrier();
% if is_packed
  % for row in range(patch_rows)
            let group{{ row }} = shared_group(across + {{ row }} * ACROSS);
  % endfor
  % for token in range(patch_tokens)
            {
                let at = down + {{ token }} * DOWN;
                let low = inputs[at];
                let high = inputs[TOKENS + at];
                let summary = bitcast<vec4f>(inputs[2 * TOKENS + at]);
    % for row in range(patch_rows)
                sums[{{ token }}][{{ row }}] = add_product(sums[{{ token }}][{{ row }}], group{{ row }}, low, high, summary);
    % endfor
            }
  % endfor
% else
            for (var quad = 0u; quad < 8; quad++) {
  % for row in range(patch_rows)
                let w{{ row }} = vec4f(weights[quad * ROWS + across + {{ row }} * ACROSS]);
  % endfor
  % for token in range(patch_tokens)
                let x{{ token }} = bitcast<vec4f>(inputs[quad * TOKENS + down + {{ token }} * DOWN]);
    % for row in range(patch_rows)
                sums[{{ token }}][{{ row }}] = add_dot(sums[{{ token }}][{{ row }}], w{{ row }}, x{{ token }});
    % endfor
  % endfor
            }
% endif
        }
% for token in range(patch_tokens)
        if (first + down + {{ token }} * DOWN < count) {
            let token = listed_token(list, first + down + {{ token }} * DOWN);
  % for row in range(patch_rows)
            store(token, place.y * ROWS + across + {{ row }} * ACROSS, sums[{{ token }}][{{ row }}]);
  % endfor
        }
% endfor
    }
}

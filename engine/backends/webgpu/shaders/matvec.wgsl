// The product for a few tokens, which is bound by memory. Grid: (blocks of tokens, tiles).
// A thread takes one row of the tile, and every SLICES-th group of it.
% include "product.wgsl"
var<storage, read> routes: array<f32>;

const SLICES = THREADS / TILE_ROWS;
var<workgroup> slices: array<f32, {{ tokens }} * THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_token = place.x * {{ tokens }};
    let lane = thread % TILE_ROWS;
    var row = place.y * TILE_ROWS + lane;
    if (sizes.used != 0) {
        let expert = u32(routes[route_of(first_token)]) - sizes.first_expert;
        if (expert >= sizes.experts) { return; }
        row += expert * sizes.rows;
    }
% for token in range(tokens)
    let input{{ token }} = input_of(first_token + {{ token }});
    var sum{{ token }} = 0.0;
% endfor

    for (var first = thread / TILE_ROWS; first < sizes.groups; first += {{ in_flight }} * SLICES) {
% for ahead in range(in_flight)
        let index{{ ahead }} = min(first + {{ ahead }} * SLICES, sizes.groups - 1);
        let stored{{ ahead }} = fetch(row, index{{ ahead }});
% endfor
% for ahead in range(in_flight)
        {
            let group = unpack(stored{{ ahead }}, index{{ ahead }});
            let is_inside = first + {{ ahead }} * SLICES < sizes.groups;
  % if not is_packed and tiling.has_offset
            let values = values_of(group);
  % elif not is_packed
            let values = array({% for quad in range(8) %}{{ unscaled("group", quad) }}, {% endfor %});
  % endif
  % for token in range(tokens)
            {
    % if is_packed
                let at = input{{ token }} + 3 * index{{ ahead }};
                let product = add_product(0, group, x[at], x[at + 1], bitcast<vec4f>(x[at + 2]));
    % else
                let at = input{{ token }} + 8 * index{{ ahead }};
                var products = vec2f(0);
      % for quad in range(8)
                products[{{ quad // 4 }}] = add_dot(products[{{ quad // 4 }}], values[{{ quad }}], bitcast<vec4f>(x[at + {{ quad }}]));
      % endfor
                let product = {{ "products.x + products.y" if tiling.has_offset else "dot(products, group.scale)" }};
    % endif
                sum{{ token }} += select(0.0, product, is_inside);
            }
  % endfor
        }
% endfor
    }

% for token in range(tokens)
    slices[{{ token }} * THREADS + thread] = sum{{ token }};
% endfor
    workgroupBarrier();
    let token = thread / TILE_ROWS;
    if (token < {{ tokens }}) {
        var sum = 0.0;
% for slice in range(threads // tile_rows)
        sum += slices[token * THREADS + {{ slice }} * TILE_ROWS + lane];
% endfor
        store(first_token + token, place.y * TILE_ROWS + lane, sum);
    }
}

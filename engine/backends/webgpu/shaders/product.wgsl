// What the matrix products share. A token is a row of activations, and a row is one of the matrix.
// With experts, a token is a pair of an activation row and one of its experts, each of which has a matrix of its own.
struct Sizes {
    rows: u32,
    groups: u32,
    tokens: u32,  // rows of the step
    out_stride: u32,
    first_column: u32,  // of the result
    accumulate: u32,
    has_affine: u32,
    used: u32,  // so many tokens belong to one row of the step. 0 without experts
    sharing: u32,  // so many consecutive tokens read the same row of x
    routes_stride: u32,
    first_expert: u32,  // of those that are bound
    experts: u32,
}
var<uniform> sizes: Sizes;
% include "formats.wgsl"
var<storage, read> affine: array<vec2f>;  // [expert][row] a scale and a bias
var<storage, read> x: array<vec4u>;  // F32, or in the form of packing.wgsl
var<storage, read> layer_routes: array<f32>;  // name the experts for `affine`: see ExpertFfn in ops.py
var<storage, read_write> out: array<f32>;

fn route_of(token: u32) -> u32 { return token / sizes.used * sizes.routes_stride + token % sizes.used * 2; }

// Where a token's activations start in x.
fn input_of(token: u32) -> u32 { return token / sizes.sharing * sizes.groups * {{ 3 if is_packed else 8 }}; }

fn store(token: u32, row: u32, sum: f32) {
    if (row >= sizes.rows) { return; }
    var value = sum;
    if (sizes.has_affine != 0) {
        var at = row;
        if (sizes.used != 0) { at += u32(layer_routes[route_of(token)]) * sizes.rows; }
        value = value * affine[at].x + affine[at].y;
    }
    let index = token * sizes.out_stride + sizes.first_column + row;
    if (sizes.accumulate != 0) { value += out[index]; }
    out[index] = value;
}

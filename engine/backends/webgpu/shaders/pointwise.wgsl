// The functions of single values, in the same columns of each head. Grid: (columns of all heads, rows).
struct Sizes {
    choice: u32,
    width: u32,  // of a head
    heads: u32,
    x_stride: u32,
    x_head: u32,
    x_start: u32,
    out_stride: u32,
    out_head: u32,
    out_start: u32,
    up_gap: u32,  // from a gate to what it multiplies. 0 if there is none
    only_images: u32,
    output_rows: u32,  // where the batch lists them, if the rows are those
    limit: f32,
}
var<uniform> sizes: Sizes;
% include "batch.wgsl"
% if packs
% include "packing.wgsl"
% endif
% set x = "out" if is_in_place else "x"
% if not is_in_place
var<storage, read> x: array<f32>;
% endif
var<storage, read> parameters: array<f32>;
var<storage, read_write> out: array<f32>;

// Some drivers give NaN for a large argument.
fn bounded_tanh(x: f32) -> f32 { return tanh(select(x, 15 * sign(x), abs(x) > 15)); }

fn silu(x: f32) -> f32 { return x * sigmoid(x); }

fn gelu(x: f32) -> f32 { return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)); }

// With formula 7.1.26 of Abramowitz and Stegun.
fn exact_gelu(x: f32) -> f32 {
    let t = 1 / (1 + 0.2316418883 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    return x * select(tail, 1 - tail, x >= 0);
}

// Unlike `clamp`, it keeps a NaN.
fn within(x: f32, least: f32, most: f32) -> f32 { return select(select(x, least, x < least), most, x > most); }

fn squared_relu(x: f32) -> f32 { return select(x * x, 0.0, x < 0); }

// Stores the result, and returns it.
fn apply(place: vec2u) -> f32 {
    let head = place.x / sizes.width;
    let column = place.x % sizes.width;
    if (head >= sizes.heads) { return 0.0; }
    if (sizes.only_images != 0 && row_word(place.y, TOKEN_TYPE) == 0) { return 0.0; }
    let source = place.y * sizes.x_stride + head * sizes.x_head + sizes.x_start + column;
    let index = place.y * sizes.out_stride + head * sizes.out_head + sizes.out_start + column;
    let given = {{ x }}[source];
    var up = 1.0;
    if (sizes.up_gap != 0) { up = {{ x }}[source + sizes.up_gap]; }
    var result = given;
    switch (sizes.choice) {
        case {{ functions.ADD }}u: { result += out[index]; }
        case {{ functions.SIGMOID_GATE }}u: { result = out[index] * sigmoid(given); }
        case {{ functions.SILU_GATE }}u: { result = out[index] * silu(given); }
        case {{ functions.GELU_GATE }}u: { result *= gelu(out[index]); }
        case {{ functions.SQUARED_RELU }}u: { result = squared_relu(given); }
        case {{ functions.SILU }}u: { result = silu(given); }
        case {{ functions.GELU }}u: { result = gelu(given); }
        case {{ functions.EXACT_GELU }}u: { result = exact_gelu(given); }
        case {{ functions.CLAMP }}u: { result = within(given, parameters[0], parameters[1]); }
        case {{ functions.CLAMPED_SWIGLU }}u: {
            result = within(given, LOWEST, 7);
            result *= sigmoid(1.702 * result);
            if (sizes.up_gap != 0) { up = within(up, -7, 7) + 1; }
        }
        case {{ functions.CLAMPED_SILU }}u: {
            result = silu(within(given, LOWEST, 10));
            up = within(up, -10, 10);
        }
        case {{ functions.SOFT_CAP }}u: { result = sizes.limit * bounded_tanh(given / sizes.limit); }
        case {{ functions.KEY_DECAY }}u: {  // the parameters are each column's bias, and then each head's decay
            let decay = parameters[sizes.heads * sizes.width + head];
            result = exp(sizes.limit * sigmoid(-decay * (given + parameters[place.x])));
        }
        case {{ functions.KEEP_OWN_RANKS }}u: {
            let row = select(place.y, batch[sizes.output_rows + place.y], sizes.output_rows != 0);
            result = select(0.0, given, u32(parameters[column]) == row_word(row, ADAPTER));
        }
        default: {}
    }
    out[index] = result * up;
    return result * up;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let result = apply(vec2u(place.x * THREADS + thread, place.y));
% if packs
    staged[thread] = result;
    pack_staged(place, thread, 1, sizes.out_stride / 32);
% endif
}

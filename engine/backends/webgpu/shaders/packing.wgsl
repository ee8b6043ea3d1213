// Writes activations as the operand of packed dot products.
// A group of 32 becomes three vectors: two of signed bytes, and (scale, sum, sum of the first 16, sum of the rest).
var<storage, read_write> operand: array<vec4u>;

fn pack_group(group: u32, values: array<vec4f, 8>) {
    var bits = 0u;
% for quad in range(8)
    bits = max(bits, largest_bits(values[{{ quad }}]));
% endfor
    let scale = bitcast<f32>(bits) / 127;
    let inverse = select(0.0, 1 / scale, scale > 1e-36);
    var sums = vec2f(0);
    var codes: array<vec4u, 2>;
% for quad in range(8)
    let rounded{{ quad }} = round(values[{{ quad }}] * inverse);
    sums[{{ quad // 4 }}] += total_of(rounded{{ quad }});
    codes[{{ quad // 4 }}][{{ quad % 4 }}] = pack4xI8(vec4i(rounded{{ quad }}));
% endfor
    operand[3 * group] = codes[0];
    operand[3 * group + 1] = codes[1];
    operand[3 * group + 2] = bitcast<vec4u>(scale * vec4f(1, sums.x + sums.y, sums));
}

// For shaders whose workgroups lie side by side in a row, with `size` values for each thread.
var<workgroup> staged: array<f32, 4 * THREADS>;

fn pack_staged(place: vec3u, thread: u32, size: u32, row_groups: u32) {
    workgroupBarrier();
    let group = place.x * size * THREADS / 32 + thread;
    if (thread >= size * THREADS / 32 || group >= row_groups) { return; }
    pack_group(place.y * row_groups + group, array(
% for quad in range(8)
        vec4f({% for lane in range(4) %}staged[32 * thread + {{ 4 * quad + lane }}], {% endfor %}),
% endfor
    ));
}

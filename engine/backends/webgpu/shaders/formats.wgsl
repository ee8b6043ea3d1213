// Reads 32 values of a row of weights, in the layout of ../tiling.py. The shader's Sizes have `groups`.
% set name = tiling.format.name
% set low_bits, high_bits = tiling.bits
% set vectors = [1, low_bits // 4] | max
// Two views of one buffer.
var<storage, read> weight_quads: array<vec4u>;
var<storage, read> weight_words: array<u32>;

const TILE_ROWS = {{ tile_rows }}u;
const BLOCK_GROUPS = {{ tiling.block_groups }}u;
const FACTOR_BYTES = {{ tiling.factor_bytes }}u;

// As it lies in memory. Fetching it is apart from unpacking it, so that other work can hide the wait.
struct Stored {
    low: array<vec4u, {{ vectors }}>,
    high: vec2u,
    factors: vec4u,
}

// value = scale * code + offset, with a scale and an offset for each 16 values.
struct Group {
    words: array<u32, {{ [8, low_bits] | max }}>,  // four signed bytes each, or the dense values
    scale: vec2f,
    offset: vec2f,
}

// Those at this byte, in the lowest bits. Factors never straddle words.
fn bytes_at(byte: u32) -> u32 { return weight_words[byte / 4] >> (byte % 4 * 8); }

fn fetch(row: u32, group: u32) -> Stored {
    let slots = sizes.groups * TILE_ROWS;
    let tile_words = ceil_div(slots * {{ 4 * (low_bits + high_bits) }} + slots / BLOCK_GROUPS * FACTOR_BYTES, 16) * 4;
    let tile = row / TILE_ROWS * tile_words;
    let lane = row % TILE_ROWS;
    let slot = group * TILE_ROWS + lane;
    var stored: Stored;
% if low_bits >= 4
  % for vector in range(vectors)
    stored.low[{{ vector }}] = weight_quads[tile / 4 + (group * {{ vectors }} + {{ vector }}) * TILE_ROWS + lane];
  % endfor
% else
    stored.low[0] = vec4u(weight_words[tile + 2 * slot], weight_words[tile + 2 * slot + 1], 0, 0);
% endif
% for word in range(high_bits)
    stored.high[{{ word }}] = weight_words[tile + {{ low_bits }} * slots + {{ high_bits }} * slot + {{ word }}];
% endfor
    let at = 4 * (tile + {{ low_bits + high_bits }} * slots) + (group / BLOCK_GROUPS * TILE_ROWS + lane) * FACTOR_BYTES;
    let own = group % BLOCK_GROUPS;
% if name in ("Q4_K", "Q5_K")
    stored.factors = weight_quads[at / 16];
% elif name in ("Q2_K", "Q6_K")
    stored.factors = vec4u(bytes_at(at + 16), bytes_at(at + 2 * own), 0, 0);
% elif name == "Q3_K"
    stored.factors = vec4u(bytes_at(at + 12), bytes_at(at + own % 4 * 2), bytes_at(at + 8 + own % 2 * 2), 0);
% elif name == "IQ4_XS"
    stored.factors = vec4u(bytes_at(at), bytes_at(at + 4), 0, 0);
% elif not tiling.is_dense
    stored.factors.x = bytes_at(at);
% endif
    return stored;
}

fn signed_bytes(word: u32) -> vec4i { return (vec4i(bitcast<i32>(word)) << vec4u(24, 16, 8, 0)) >> vec4u(24); }

fn two_bytes(word: u32) -> vec2u { return vec2u(word, word >> 8) & vec2u(255); }

// Turns four codes into signed bytes.
fn decode(codes: u32) -> u32 {
% if name in ("IQ4_NL", "IQ4_XS", "MXFP4")
  % if name == "MXFP4"
    // 0, 1, 2, 3, 4, 6, 8, 12, and their negatives
    let table = vec4u(0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu);
  % else
    // -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
    let table = vec4u(0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u);
  % endif
    let each = vec4u(codes) >> vec4u(0, 8, 16, 24);
    let is_odd_word = (each & vec4u(4)) != vec4u(0);
    let low = select(table.xxxx, table.yyyy, is_odd_word);
    let words = select(low, select(table.zzzz, table.wwww, is_odd_word), (each & vec4u(8)) != vec4u(0));
    let levels = ((words >> ((each & vec4u(3)) * 8)) & vec4u(255)) << vec4u(0, 8, 16, 24);
    return levels.x | levels.y | levels.z | levels.w;
% elif tiling.has_offset
    return codes;
% else
    // Takes the middle code off each byte, with no borrow from the next.
    return (codes + {{ (128 - 2 ** (low_bits + high_bits - 1)) * 16843009 if low_bits < 8 else 0 }}u) ^ 0x80808080u;
% endif
}

// Four codes, from the `bits` words that hold that many bits of each.
% macro quad_of(words, bits, quad)
(({{ words }}[{{ quad % bits }}] >> {{ quad // bits * bits }}u) & {{ (2 ** bits - 1) * 16843009 }}u)
{%- endmacro %}

fn unpack(stored: Stored, index: u32) -> Group {
    var group: Group;
% for word in range([8, low_bits] | max)
  % if low_bits >= 8
    group.words[{{ word }}] = stored.low[{{ word // 4 }}][{{ word % 4 }}];
  % elif high_bits
    group.words[{{ word }}] = decode(
        {{ quad_of("stored.low[0]", low_bits, word) }} | ({{ quad_of("stored.high", high_bits, word) }} << {{ low_bits }}u));
  % else
    group.words[{{ word }}] = decode({{ quad_of("stored.low[0]", low_bits, word) }});
  % endif
% endfor
    let own = index % BLOCK_GROUPS;
    let factors = stored.factors;
    let head = unpack2x16float(factors.x);
% if tiling.is_dense
    group.scale = vec2f(1);
% elif name in ("Q4_1", "Q5_1")
    group.scale = head.xx;
    group.offset = head.yy;
% elif name == "Q2_K"
    // Each 16 values have a byte: a 4-bit scale below a 4-bit minimum.
    group.scale = head.x * vec2f(two_bytes(factors.y) & vec2u(15));
    group.offset = -head.y * vec2f(two_bytes(factors.y) >> vec2u(4));
% elif name == "Q3_K"
    // 6-bit scales: low bits in the nibbles of bytes 0 to 7, and high bits in the pairs of bytes 8 to 11.
    let low = two_bytes(factors.y >> (own / 4 * 4)) & vec2u(15);
    let high = two_bytes(factors.z >> (own / 2 * 2)) & vec2u(3);
    group.scale = head.x * (vec2f(low + high * 16) - 32);
% elif name in ("Q4_K", "Q5_K")
    // 6-bit scales and minimums. The first four of each fill the low bits of a word. The last four have their low bits
    // in the last word, and their high bits on top of the first four.
    let last = (vec2u(factors.w, factors.w >> 4) & vec2u(0x0f0f0f0fu)) | ((factors.yz >> vec2u(2)) & vec2u(0x30303030u));
    let both = head * vec2f((select(last, factors.yz, own < 4) >> vec2u(own % 4 * 8)) & vec2u(63));
    group.scale = both.xx;
    group.offset = -both.yy;
% elif name == "Q6_K"
    group.scale = head.x * vec2f(signed_bytes(factors.y).xy);
% elif name == "IQ4_XS"
    // 6-bit scales: a nibble, and two bits of the short after the F16 factor.
    group.scale = head.xx * (f32(((factors.y >> (4 * own)) & 15) + ((factors.x >> (16 + 2 * own)) & 3) * 16) - 32);
% elif name == "MXFP4"
    group.scale = vec2f(bitcast<f32>((max(factors.x & 255, 1) - 1) << 23));  // 2^(byte - 128)
% else
    group.scale = head.xx;
% endif
    return group;
}

// A group's four values from 4 * quad on, before their scale and offset.
% macro unscaled(group, quad)
  % if name == "F32"
bitcast<vec4f>(vec4u({% for word in range(4) %}{{ group }}.words[{{ 4 * quad + word }}], {% endfor %}))
  {%- elif name == "F16" %}
from_halves(vec2u({{ group }}.words[{{ 2 * quad }}], {{ group }}.words[{{ 2 * quad + 1 }}]))
  {%- elif name == "BF16" %}
from_brain_floats(vec2u({{ group }}.words[{{ 2 * quad }}], {{ group }}.words[{{ 2 * quad + 1 }}]))
  {%- else %}
vec4f(signed_bytes({{ group }}.words[{{ quad }}]))
  {%- endif %}
{%- endmacro %}

fn from_brain_floats(words: vec2u) -> vec4f {
    return bitcast<vec4f>((words.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000u));
}

// A group's values, four by four.
fn values_of(group: Group) -> array<vec4f, 8> {
    return array(
% for quad in range(8)
        {{ unscaled("group", quad) }} * group.scale[{{ quad // 4 }}]{% if tiling.has_offset %} + group.offset[{{ quad // 4 }}]{% endif %},
% endfor
    );
}

% if is_packed
// Adds the product of a group with 32 activations, which are in the form of packing.wgsl.
fn add_product(sum: f32, group: Group, first: vec4u, second: vec4u, summary: vec4f) -> f32 {
  % for side in ("first", "second")
    % set start = 4 * loop.index0
    let {{ side }}_dot = {{ 0 if loop.first or tiling.has_two_scales else "first_dot" }}{% for quad in range(4) %} + dot4I8Packed(group.words[{{ start + quad }}], {{ side }}[{{ quad }}]){% endfor %};
  % endfor
  % if tiling.has_two_scales
    let product = fma(summary.x, fma(group.scale.x, f32(first_dot), group.scale.y * f32(second_dot)), sum);
    return product{% if tiling.has_offset %} + dot(group.offset, summary.zw){% endif %};
  % else
    let product = fma(summary.x * group.scale.x, f32(second_dot), sum);
    return {{ "fma(group.offset.x, summary.y, product)" if tiling.has_offset else "product" }};
  % endif
}
% endif

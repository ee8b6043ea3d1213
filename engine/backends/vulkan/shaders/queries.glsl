// What the two attention shaders share. Grid: (KV heads x blocks of their query heads, splits, rows).
// A workgroup takes up to QUERIES queries that read one KV head: the same heads of consecutive rows of a sequence.
// Only the workgroup of the first of those rows runs. Splits share out the keys, and merge.comp joins their parts.
#include "heads.glsl"
#include "coded.glsl"

layout(constant_id = 3) const uint QUERIES = 4;
const float NO_SCORE = -1e30;

layout(push_constant) uniform Arguments {
    Heads heads;
    OutFloats4 parts;  // [row][head][split][the weighted values, then (best score, sum of weights, splits used, 0)]
    Floats levels;
    float scale;
    uint window;
};

struct Queries {
    Row first;
    uint first_row, rows, kv_head, first_head, heads, heads_in_row;
    uint first_key, end_key;  // that any of them sees
};

uint first_key_of(uint position) { return position - min(position, window - 1); }

// False if this workgroup has none.
bool find_queries(out Queries own) {
    const uint group = heads.count / heads.kv_count, skipped = gl_WorkGroupID.x / heads.kv_count * QUERIES;
    own.heads_in_row = min(group, QUERIES);
    own.first_row = gl_NumWorkGroups.z - 1 - gl_WorkGroupID.z;  // late rows have most to do, so they start first
    own.first = heads.rows.at[own.first_row];
    own.rows = min(QUERIES / own.heads_in_row, own.first.after + 1);
    own.kv_head = gl_WorkGroupID.x % heads.kv_count;
    own.first_head = own.kv_head * group + skipped;
    own.heads = min(own.heads_in_row, group - skipped);
    own.first_key = first_key_of(own.first.position);
    own.end_key = own.first.position + own.rows + keys_ahead(own.first, own.rows - 1);
    return own.first.position != UNUSED && own.first.before % (QUERIES / own.heads_in_row) == 0;
}

bool is_real(Queries own, uint query) { return query / own.heads_in_row < own.rows && query % own.heads_in_row < own.heads; }
uint position_of(Queries own, uint query) { return own.first.position + query / own.heads_in_row; }
bool sees(Queries own, uint position, uint key) {
    if (AHEAD > 0 && key > position) return key - position <= keys_ahead(own.first, position - own.first.position);
    return key <= position && position - key < window;
}

vec4 query_quad(Queries own, uint query, uint quad) {
    const uint start = head_start(heads, own.first_row + query / own.heads_in_row, own.first_head + query % own.heads_in_row);
    return is_real(own, query) ? heads.qkv.at[start + quad] * scale : vec4(0);
}

// Eight dimensions of a key, and four of a value, as halves.
uvec4 key_halves(uvec2 page, uint kv_head, uint position, uint vector) {
    if (KEY_BITS == 0) return Words4(page).at[key_index(kv_head, position, 2 * vector) / 2];
    return uvec4(to_halves(decoded_quad(Words(page), levels, kv_head, KEYS, position, 2 * vector)),
                 to_halves(decoded_quad(Words(page), levels, kv_head, KEYS, position, 2 * vector + 1)));
}
uvec2 value_halves(uvec2 page, uint kv_head, uint position, uint quad) {
    if (KEY_BITS == 0) return Words2(page).at[value_index(kv_head, position, quad)];
    return to_halves(decoded_quad(Words(page), levels, kv_head, VALUES, position, quad));
}

uint part_start(Queries own, uint query) {
    const uint head = (own.first_row + query / own.heads_in_row) * heads.count + own.first_head + query % own.heads_in_row;
    return (head * gl_NumWorkGroups.y + gl_WorkGroupID.y) * (VALUE_QUADS + 1);
}

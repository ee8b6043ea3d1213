#version 450
// Turns rows into tiles: from a file's order or, with LANES, from the CPU's panels. Grid: (words of a tile, tiles, experts).
#include "common.glsl"
#include "tiles.glsl"

// As `Field` in formats.py. From 8 bits on, values lie one after another.
struct Field {
    uint start, bits, run, highest_first;
};

layout(constant_id = 1) const uint LOW_START = 0;
layout(constant_id = 2) const uint LOW_BITS = 8;
layout(constant_id = 3) const uint LOW_RUN = 0;
layout(constant_id = 4) const uint LOW_HIGHEST_FIRST = 0;
layout(constant_id = 5) const uint HIGH_START = 0;
layout(constant_id = 6) const uint HIGH_BITS = 0;
layout(constant_id = 7) const uint HIGH_RUN = 0;
layout(constant_id = 8) const uint HIGH_HIGHEST_FIRST = 0;
layout(constant_id = 9) const uint BLOCK_GROUPS = 1;
layout(constant_id = 10) const uint BLOCK_BYTES = 34;
layout(constant_id = 11) const uint FACTOR_BYTES = 2;
layout(constant_id = 12) const uint LANES = 0;
layout(constant_id = 13) const uint PANEL_BLOCK_BYTES = 34;  // a dense format's block is one value there
#define LOW Field(LOW_START, LOW_BITS, LOW_RUN, LOW_HIGHEST_FIRST)
#define HIGH Field(HIGH_START, HIGH_BITS, HIGH_RUN, HIGH_HIGHEST_FIRST)

layout(push_constant) uniform Arguments {
    Words stored;
    OutWords tiles;  // or, with LANES, a table of each expert's address
    Words2 places;   // see panel_places in gpu/host_experts.py
    uint row_bytes, groups;
};

uint stored_byte(uint tile_row, uint block, uint offset) {
    const uint column = block * BLOCK_BYTES + offset, row = (gl_WorkGroupID.z * gl_NumWorkGroups.y + gl_WorkGroupID.y) * TILE_ROWS + tile_row;
    if (column >= row_bytes) return 0;
    uint index = row * row_bytes + column;
    if (LANES > 0) {
        const uvec2 place = places.at[column % PANEL_BLOCK_BYTES];
        index = row / (2 * LANES) * 2 * LANES * row_bytes + (column / PANEL_BLOCK_BYTES * 2 + row / LANES % 2) * LANES * PANEL_BLOCK_BYTES;
        index += place.x + row % LANES * place.y;
    }
    return stored.at[index / 4] >> index % 4 * 8 & 255u;
}

uint byte_of_codes(Field field, uint index, uint byte) {
    const uint words = min(field.bits, 4), vectors = field.bits / words, vector = index / words / TILE_ROWS;
    const uint row = index / words % TILE_ROWS, group = vector / vectors, word = vector % vectors * 4 + index % words;
    if (field.bits >= 8) return stored_byte(row, group, field.start + 4 * word + byte);
    const uint per_byte = 8 / field.bits;
    uint codes = 0;
    for (uint slot = 0; slot < per_byte; slot++) {
        const uint value = group % BLOCK_GROUPS * GROUP + 4 * (word * per_byte + slot) + byte, run = value / field.run;
        const uint from = stored_byte(row, group / BLOCK_GROUPS, field.start + run / per_byte * field.run + value % field.run);
        const uint place = field.highest_first != 0 ? per_byte - 1 - run % per_byte : run % per_byte;
        codes |= (from >> place * field.bits & (1u << field.bits) - 1) << slot * field.bits;
    }
    return codes;
}

uint past(Field field, uint offset) { return offset < field.start ? offset : offset + BLOCK_GROUPS * GROUP * field.bits / 8; }

// A block's factors lie around its codes.
uint byte_of_factors(uint index) {
    const uint offset = index % FACTOR_BYTES, owner = index / FACTOR_BYTES;
    const uint in_block = LOW.start < HIGH.start ? past(HIGH, past(LOW, offset)) : past(LOW, past(HIGH, offset));
    return stored_byte(owner % TILE_ROWS, owner / TILE_ROWS, in_block);
}

void main() {
    const Planes planes = planes_of(groups, LOW_BITS, HIGH_BITS, BLOCK_GROUPS, FACTOR_BYTES);
    const uint index = gl_GlobalInvocationID.x;
    if (index >= planes.end) return;
    uint word = 0;
    UNROLL for (uint byte = 0; byte < 4; byte++) {
        if (index < planes.high) word |= byte_of_codes(LOW, index, byte) << 8 * byte;
        else if (HIGH_BITS > 0 && index < planes.factors) word |= byte_of_codes(HIGH, index - planes.high, byte) << 8 * byte;
        else if (FACTOR_BYTES > 0) word |= byte_of_factors(4 * (index - planes.factors) + byte) << 8 * byte;
    }
    OutWords target = LANES > 0 ? OutWords(Words2(tiles).at[gl_WorkGroupID.z]) : tiles;
    target.at[gl_WorkGroupID.y * planes.end + index] = word;
}

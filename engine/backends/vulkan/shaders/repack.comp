#version 450
// Turns rows as files store them into tiles. Grid: (words of a tile, tiles).
#include "common.glsl"
#include "tiles.glsl"

// As `Field` in formats.py. From 8 bits on, values lie one after another.
struct Field {
    uint start, bits, run, highest_first;
};

layout(push_constant) uniform Arguments {
    Field low, high;
    Words stored;
    OutWords tiles;
    uint row_bytes, groups, block_groups, block_bytes;
    uint factor_bytes;
};

uint stored_byte(uint row, uint block, uint offset) {
    const uint column = block * block_bytes + offset, index = (gl_WorkGroupID.y * TILE_ROWS + row) * row_bytes + column;
    return column < row_bytes ? stored.at[index / 4] >> index % 4 * 8 & 255u : 0;
}

uint byte_of_codes(Field field, uint index, uint byte) {
    const uint words = min(field.bits, 4), vectors = field.bits / words, vector = index / words / TILE_ROWS;
    const uint row = index / words % TILE_ROWS, group = vector / vectors, word = vector % vectors * 4 + index % words;
    if (field.bits >= 8) return stored_byte(row, group, field.start + 4 * word + byte);
    const uint per_byte = 8 / field.bits;
    uint codes = 0;
    for (uint slot = 0; slot < per_byte; slot++) {
        const uint value = group % block_groups * GROUP + 4 * (word * per_byte + slot) + byte, run = value / field.run;
        const uint from = stored_byte(row, group / block_groups, field.start + run / per_byte * field.run + value % field.run);
        const uint place = field.highest_first != 0 ? per_byte - 1 - run % per_byte : run % per_byte;
        codes |= (from >> place * field.bits & (1u << field.bits) - 1) << slot * field.bits;
    }
    return codes;
}

uint past(Field field, uint offset) { return offset < field.start ? offset : offset + block_groups * GROUP * field.bits / 8; }

// A block's factors lie around its codes.
uint byte_of_factors(uint index) {
    const uint offset = index % factor_bytes, owner = index / factor_bytes;
    const uint in_block = low.start < high.start ? past(high, past(low, offset)) : past(low, past(high, offset));
    return stored_byte(owner % TILE_ROWS, owner / TILE_ROWS, in_block);
}

void main() {
    const Planes planes = planes_of(groups, low.bits, high.bits, block_groups, factor_bytes);
    const uint index = gl_GlobalInvocationID.x;
    if (index >= planes.end) return;
    uint word = 0;
    if (index >= planes.factors) {
        for (uint byte = 0; byte < 4; byte++) word |= byte_of_factors(4 * (index - planes.factors) + byte) << 8 * byte;
    } else {
        const bool is_high = index >= planes.high;
        const Field field = is_high ? high : low;
        for (uint byte = 0; byte < 4; byte++) word |= byte_of_codes(field, index - (is_high ? planes.high : 0), byte) << 8 * byte;
    }
    tiles.at[gl_WorkGroupID.y * planes.end + index] = word;
}

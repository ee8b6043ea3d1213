// A matrix is a list of tiles of 16 rows. A tile has three planes, so that neighbouring threads, which take
// neighbouring rows, load neighbouring bytes:
//   low      [group][vector][row][up to 4 words]   the low bits of a group's 32 codes, or its dense values
//   high     [group][row][1 or 2 words]            the codes' other bits
//   factors  [block][row][bytes]                   the rest of the block, in file order
// A word of codes has a byte for each value of a quad. Consecutive quads take consecutive bits of those bytes.
const uint TILE_ROWS = 16;

struct Planes {
    uint high, factors, end;  // words from the tile's start
};

Planes planes_of(uint groups, uint low_bits, uint high_bits, uint block_groups, uint factor_bytes) {
    const uint high = groups * TILE_ROWS * low_bits, factors = high + groups * TILE_ROWS * high_bits;
    return Planes(high, factors, factors + groups / block_groups * factor_bytes * (TILE_ROWS / 4));
}

// Tiled weights as cuBLAS's operands, [rows, spans * SPAN]. Compiled for each FORMAT. A block of two warps does a tile.
KERNEL(64) expand(const u8 *weights, int spans, Operands<8> *out) {
    unpack_tile<FORMAT>(weights, spans, [&](uint4 eight, u64 index) {
        Operands<8> converted;
        UNROLL for (int at = 0; at < 8; at++) converted.v[at] = to_operand(half_at(eight, at));
        out[index] = converted;
    });
}

// A block looks up one token.
KERNEL(64) look_up(const u8 *weights, int spans, const int *tokens, View out, float scale) {
    read_row<FORMAT>(weights, spans, tokens[blockIdx.x], out.cell(blockIdx.x), out.size, scale);
}

// What an indexer's two shaders share. A step's rows take turns at `scores`.
#include "row_cache.glsl"

layout(push_constant) uniform Arguments {
    RowCache cache;
    Rows rows;
    Floats4 queries;
    Floats weights;    // may be null
    OutFloats scores;  // [the rows from `first_row` on][most_blocks]
    OutFloats chosen;
    uint first_row, heads, count, most_blocks;
};

uint finished_blocks(Row row) { return (row.position + 1) / cache.block; }  // none for an unused row

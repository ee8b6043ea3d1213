// Intel's AMX, which the avx512 library uses for prefill. CMake defines WITH_AMX on Linux, if the assembler knows it.
#pragma once

#include "tiles.h"

#ifdef WITH_AMX
enum { AMX_TOKENS = 12 };  // of a tile. Their sums take 24 of the 32 vector registers

// Set when the library loads, if the processor and the system allow it and LAYERLINE_AMX is not 0.
EXPORT extern int32_t uses_amx;

// A thread's products go between these two.
void amx_configure(void);
void amx_release(void);

// As a format's `add_expanded`, with the same bits, for AMX_TOKENS or more and a scale for every 32 values.
// It takes the zero point off the chunk's codes.
void amx_add_expanded(const Blocks *format, Expanded *chunk, const Tile *tile, int tokens, Sums *out);
#endif

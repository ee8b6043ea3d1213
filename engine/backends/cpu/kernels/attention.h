// What attention over F16 pages and over compressed ones share.
#pragma once

#include "kernels.h"

enum { TILE_QUERIES = REGISTERS == 32 ? 6 : 3, SPAN_TOKENS = 8 * PAGE_TOKENS };
enum { F16_OVERFLOW = 65520 };
enum { STRIP = 4 };  // vectors of sums per query that are kept in registers

typedef struct {
    const Heads *heads;
    const StepData *step;
    int sequence, kv_head;
    float queries[TILE_QUERIES][MAX_HEAD_SIZE], sums[TILE_QUERIES][MAX_HEAD_SIZE];
    float sketches[TILE_QUERIES][MAX_HEAD_SIZE];  // the queries, rotated once more
    float scores[TILE_QUERIES][SPAN_TOKENS];
    float peaks[TILE_QUERIES];
    vfloat totals[TILE_QUERIES];
} Tile;

INLINE const uint16_t *page_at(const Tile *tile, int position) {
    return keys_of(tile->heads, tile->step, tile->sequence, position, tile->kv_head);
}

void rotate(float *x, int size, int number);
void rotate_back(float *x, int size);
void store_coded(const Heads *heads, uint8_t *page, int slot, float *key, float *value);
void score_coded(Tile *tile, int queries, int start, int length);
void weigh_coded(Tile *tile, int queries, int start, int length);

#version 450
// Lists a row's best blocks. It finds the lowest score that is chosen, a byte at a time. Grid: (rows).
#include "common.glsl"
#include "indexer.glsl"

shared uint counts[256], equal_counts[THREADS];

uint merit_of(uint block) { return to_ordered(scores.at[gl_WorkGroupID.x * most_blocks + block]); }

void main() {
    const uint index = first_row + gl_WorkGroupID.x, blocks = finished_blocks(rows.at[index]), start = 4 * index * quads_in_row(count + 1);
    if (blocks <= count) {
        for (uint at = THREAD; at <= count; at += THREADS) chosen.at[start + at] = at < blocks ? at : 0;
        return;
    }
    uint least = 0, equals = count;  // the latter are still to be chosen among those that start as `least` does
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (uint byte = THREAD; byte < 256; byte += THREADS) counts[byte] = 0;
        barrier();
        for (uint block = THREAD; block < blocks; block += THREADS)
            if ((merit_of(block) ^ least) >> shift >> 8 == 0) atomicAdd(counts[merit_of(block) >> shift & 255], 1u, IN_WORKGROUP);
        barrier();
        uint byte = 255;
        while (counts[byte] < equals) equals -= counts[byte--];
        least |= byte << shift;
        barrier();
    }
    // Each thread lists a run of blocks, after those of the threads before it. A count's top bit tells of a bad score.
    const uint run = ceil_div(blocks, THREADS), first = THREAD * run, end = min(first + run, blocks), BAD = 1u << 31;
    uint above = 0, equal = 0, bad = 0;
    for (uint block = first; block < end; block++) {
        const uint own = merit_of(block);
        above += uint(own > least), equal += uint(own == least);
        if (own >= 0xff800000u || own < 0x00800000u) bad = BAD;
    }
    counts[THREAD] = above | bad, equal_counts[THREAD] = equal;
    barrier();
    above = equal = 0;
    for (uint other = 0; other < THREAD; other++) above += counts[other] & ~BAD, equal += equal_counts[other], bad |= counts[other] & BAD;
    if (THREAD == THREADS - 1) OutWords(chosen).at[start + count] = bad == 0 ? 0 : 0x7fc00000u;
    for (uint block = first, at = above + min(equal, equals); block < end; block++)
        if (merit_of(block) > least || merit_of(block) == least && equal++ < equals) chosen.at[start + at++] = block;
}

// Finds the factors, scales, minimums and codes of K-quant blocks. k_quants.py packs them.
//
// A block is 256 values in groups of 16 or 32, and has two F16 factors. Each group has a whole scale and minimum:
//
//     value = step * code + offset,  where step = factors[0] * scale and offset = -factors[1] * minimum
//
// Where a format has no minimums, its codes and scales are signed. The search first finds each group's best step and
// offset as real numbers. The largest of those set the factors, and each group then tries the whole numbers nearby.
//
// A lane is one group, so every sum runs in one order, and all processors give the same bytes.
#include <math.h>
#include <stdint.h>

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

#if defined(_WIN32)
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum { LANES = 4, BLOCK_VALUES = 256, MAX_GROUP_VALUES = 32, MAX_BUNDLES = BLOCK_VALUES / 16 / LANES };
enum { TRIALS = 17, REFITS = 2 };

static const float NEGLIGIBLE = 1e-12f;  // far below the smallest F16, and safe to divide by

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));

typedef struct {
    int32_t group_values, code_bits, scale_bits, has_minimums;
} Grid;

typedef struct {
    float lowest, highest;
} Range;

// LANES groups, side by side.
typedef struct {
    int count;
    Range codes;
    vfloat values[MAX_GROUP_VALUES], weights[MAX_GROUP_VALUES];
    vfloat least, greatest, weight_sum, value_sum;  // the last is weighted
} Bundle;

typedef struct {
    vfloat step, offset, error;
} Line;

static inline vfloat splat(float x) { return (vfloat){x, x, x, x}; }
static inline vfloat choose(vint mask, vfloat a, vfloat b) { return (vfloat)((mask & (vint)a) | (~mask & (vint)b)); }
static inline vfloat magnitude(vfloat x) { return (vfloat)((vint)x & INT32_MAX); }
static inline vfloat inverse(vfloat x) { return choose(magnitude(x) > NEGLIGIBLE, 1 / x, splat(0)); }

#if defined(__SSE2__)
static inline vfloat lesser(vfloat a, vfloat b) { return _mm_min_ps(a, b); }
static inline vfloat greater(vfloat a, vfloat b) { return _mm_max_ps(a, b); }
#else
static inline vfloat lesser(vfloat a, vfloat b) { return choose(a < b, a, b); }
static inline vfloat greater(vfloat a, vfloat b) { return choose(a > b, a, b); }
#endif

// The nearest whole number in the range. A float near 1.5 * 2^23 has no room for a fraction.
static inline vfloat nearest(vfloat x, Range range) {
    return lesser(greater(x, splat(range.lowest)), splat(range.highest)) + 0x1.8p23f - 0x1.8p23f;
}

static Range range_of(int bits, int is_signed) {
    float lowest = is_signed ? -(1 << (bits - 1)) : 0;
    return (Range){lowest, lowest + (1 << bits) - 1};
}

// Away from zero, so that the largest scale still fits, and a tiny factor does not vanish.
static float rounded_to_f16(float x) {
    int exponent;
    frexpf(x, &exponent);
    float spacing = ldexpf(1, exponent < -13 ? -24 : exponent - 11);
    return copysignf(fminf(ceilf(fabsf(x) / spacing) * spacing, 65504), x);
}

static void load_bundle(Bundle *bundle, const Grid *grid, const float *values) {
    int count = bundle->count = grid->group_values;
    bundle->codes = range_of(grid->code_bits, !grid->has_minimums);
    vfloat least = splat(INFINITY), greatest = -least, size = {0};
    for (int i = 0; i < count; i++) {
        vfloat x = {values[i], values[count + i], values[2 * count + i], values[3 * count + i]};
        bundle->values[i] = x;
        least = lesser(least, x), greatest = greater(greatest, x), size += magnitude(x);
    }
    bundle->least = least, bundle->greatest = greatest;
    // Errors in large values count for more. Plain least squares would clip those and shrink the whole matrix, the more
    // so the fewer codes there are.
    vfloat per_mean = inverse(size) * (float)count, weight_sum = {0}, value_sum = {0};
    for (int i = 0; i < count; i++) {
        vfloat relative = magnitude(bundle->values[i]) * per_mean;
        vfloat weight = bundle->weights[i] = grid->code_bits < 4 ? 1 + relative * relative : 0.25f + relative;
        weight_sum += weight, value_sum += weight * bundle->values[i];
    }
    bundle->weight_sum = weight_sum, bundle->value_sum = value_sum;
}

// Rounds the values to a line's codes, and fits a new line to those by weighted least squares.
// Its error leaves out the values' own squares, which are the same for every line.
static Line refitted(const Bundle *bundle, vfloat step, vfloat offset, int has_minimums) {
    vfloat per_step = inverse(step), codes = {0}, squares = {0}, products = {0};
    for (int i = 0; i < bundle->count; i++) {
        vfloat code = nearest((bundle->values[i] - offset) * per_step, bundle->codes);
        vfloat weighted = bundle->weights[i] * code;
        codes += weighted, squares += weighted * code, products += weighted * bundle->values[i];
    }
    offset = splat(0);
    if (has_minimums) {
        vfloat spread = bundle->weight_sum * squares - codes * codes;
        vfloat unbounded = (squares * bundle->value_sum - codes * products) * inverse(spread);
        // If all codes are alike, the offset alone fits them. No format can store a positive one.
        offset = lesser(choose(spread > bundle->weight_sum * 0.25f, unbounded, bundle->least), offset);
    }
    vfloat rest = products - offset * codes;
    step = rest * inverse(squares);
    return (Line){step, offset, offset * (offset * bundle->weight_sum - 2 * bundle->value_sum) - step * rest};
}

static inline void keep_better(Line *best, Line other) {
    vint is_better = other.error < best->error;
    best->step = choose(is_better, other.step, best->step);
    best->offset = choose(is_better, other.offset, best->offset);
    best->error = choose(is_better, other.error, best->error);
}

// Starts from lines that put the extreme values a little inside or outside the last codes.
static Line best_line(const Bundle *bundle, int has_minimums) {
    Line best = {.error = splat(INFINITY)};
    vfloat top = bundle->greatest, bottom = lesser(bundle->least, splat(0));
    vfloat extreme = choose(top > -bottom, top, bottom);
    for (int trial = 0; trial < TRIALS; trial++) {
        float stretch = 2.0f * trial / (TRIALS - 1) - 1;  // in codes
        vfloat step, offset = {0};
        if (has_minimums) {
            step = (top - bottom) / (bundle->codes.highest + stretch);
            offset = trial % 2 ? top - step * bundle->codes.highest : bottom;
        } else {
            step = extreme / (bundle->codes.lowest - stretch);  // the negative codes reach one further
        }
        keep_better(&best, refitted(bundle, step, offset, has_minimums));
    }
    for (int i = 0; i < REFITS; i++) keep_better(&best, refitted(bundle, best.step, best.offset, has_minimums));
    return best;
}

static vfloat error_of(const Bundle *bundle, vfloat step, vfloat offset) {
    vfloat per_step = inverse(step), error = {0};
    for (int i = 0; i < bundle->count; i++) {
        vfloat above = bundle->values[i] - offset, miss = above - step * nearest(above * per_step, bundle->codes);
        error += bundle->weights[i] * miss * miss;
    }
    return error;
}

// Writes the whole scales and minimums near `line` that do best, and their codes, counted from the lowest.
static void settle(const Bundle *bundle, const Grid *grid, Line line, const float *factors, uint8_t *scales,
                   uint8_t *minimums, uint8_t *codes) {
    static const float NEARBY[] = {0, -1, 1};
    Range range = range_of(grid->scale_bits, !grid->has_minimums);
    vfloat ideal_scale = line.step * inverse(splat(factors[0])), per_minimum = inverse(splat(-factors[1]));
    vfloat mean_code = (bundle->value_sum / bundle->weight_sum - line.offset) * inverse(line.step);
    Line best = {.error = splat(INFINITY)};  // in units of the factors
    for (int i = 0; i < 3; i++) {
        vfloat scale = nearest(ideal_scale + NEARBY[i], range), step = scale * factors[0];
        vfloat offset = line.offset + (line.step - step) * mean_code;  // the line turns about the group's mean
        for (int j = 0; j < (grid->has_minimums ? 3 : 1); j++) {
            vfloat minimum = nearest(offset * per_minimum + NEARBY[j], range);
            keep_better(&best, (Line){scale, minimum, error_of(bundle, step, minimum * -factors[1])});
        }
    }
    vfloat per_step = inverse(best.step * factors[0]), offset = best.offset * -factors[1];
    for (int i = 0; i < bundle->count; i++) {
        vfloat code = nearest((bundle->values[i] - offset) * per_step, bundle->codes);
        vint stored = __builtin_convertvector(code - bundle->codes.lowest, vint);
        for (int lane = 0; lane < LANES; lane++) codes[lane * bundle->count + i] = stored[lane];
    }
    for (int lane = 0; lane < LANES; lane++)
        scales[lane] = (int)best.step[lane], minimums[lane] = (int)best.offset[lane];
}

static void fit_block(const Grid *grid, const float *values, float *factors, uint8_t *scales, uint8_t *minimums,
                      uint8_t *codes) {
    int bundle_values = LANES * grid->group_values, count = BLOCK_VALUES / bundle_values;
    Bundle bundles[MAX_BUNDLES];
    Line lines[MAX_BUNDLES];
    float longest_step = 0, lowest_offset = 0;
    for (int i = 0; i < count; i++) {
        load_bundle(&bundles[i], grid, values + i * bundle_values);
        lines[i] = best_line(&bundles[i], grid->has_minimums);
        for (int lane = 0; lane < LANES; lane++) {
            float step = lines[i].step[lane], offset = lines[i].offset[lane];
            if (fabsf(step) > fabsf(longest_step)) longest_step = step;
            if (offset < lowest_offset) lowest_offset = offset;
        }
    }
    Range range = range_of(grid->scale_bits, !grid->has_minimums);
    factors[0] = rounded_to_f16(longest_step / (grid->has_minimums ? range.highest : range.lowest));
    factors[1] = rounded_to_f16(fabsf(lowest_offset) / range.highest);
    for (int i = 0; i < count; i++)
        settle(&bundles[i], grid, lines[i], factors, scales + i * LANES, minimums + i * LANES,
               codes + i * bundle_values);
}

// values, codes: [blocks, 256]. factors: [blocks, 2], each exact as an F16. scales, minimums: [blocks, groups].
EXPORT void fit_blocks(int64_t blocks, const Grid *grid, const float *values, float *factors, uint8_t *scales,
                       uint8_t *minimums, uint8_t *codes) {
    int groups = BLOCK_VALUES / grid->group_values;
    for (int64_t i = 0; i < blocks; i++)
        fit_block(grid, values + i * BLOCK_VALUES, factors + 2 * i, scales + i * groups, minimums + i * groups,
                  codes + i * BLOCK_VALUES);
}

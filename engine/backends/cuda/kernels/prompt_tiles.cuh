// What the two kernels for a prompt's attention share. A block takes one KV head and a tile of PROMPT_QUERIES queries
// (see gpu/step_buffer.py), so that it reads each page once for all of them. Grid: (KV heads, tiles).

constexpr int PROMPT_QUERIES = 128;
constexpr float LOG2_E = 1.44269504f;

struct PromptTile {
    Row row;  // the first of its sequence
    int first_row, first_query, queries, group, first_page, last_page;
    const int *block_table;

    // False if there is none for this block.
    MEMBER bool find(Heads heads, StepData step) {
        const int index = step.query_tiles->x - (int)blockIdx.y;  // from 1; the longest first
        if (index < 1) return false;
        const int4 tile = step.query_tiles[index];
        first_row = tile.x, first_query = tile.y, queries = tile.z, group = heads.heads / heads.kv_heads;
        row = step.rows[first_row], block_table = step.block_table + row.table;
        const int last = min(first_query + PROMPT_QUERIES - 1, queries - 1) / group;
        first_page = WINDOW ? max(0, row.position + first_query / group - WINDOW + 1) / PAGE_TOKENS : 0;
        last_page = (row.position + last + keys_ahead(row, last)) / PAGE_TOKENS;
        return true;
    }

    // Past the last page, that one stands in, and is masked.
    MEMBER int page(int index) const { return block_table[table_column(min(index, last_page))]; }

    // Of a thread's upper or lower query, among the sixteen from `first` on.
    MEMBER int query(int first, int half) const { return first_query + first + half * 8 + threadIdx.x % 32 / 4; }
    MEMBER int later(int first, int half) const { return min(query(first, half), queries - 1) / group; }
    MEMBER int head(int first, int half) const { return blockIdx.x * group + min(query(first, half), queries - 1) % group; }
};

// The online softmax of a thread's two queries. Peaks are in units of log2.
struct Softmax {
    int oldest[2], newest[2];  // keys that they see
    float peaks[2], totals[2];

    MEMBER void begin(const PromptTile &tile, int first, const float *sink_logits) {
        UNROLL for (int half = 0; half < 2; half++) {
            const int position = tile.row.position + tile.later(first, half);
            oldest[half] = position - WINDOW + 1, newest[half] = position + keys_ahead(tile.row, tile.later(first, half));
            peaks[half] = sink_logits ? sink_logits[tile.head(first, half)] * LOG2_E : -1e30f;
            totals[half] = sink_logits && threadIdx.x % 4 == 0;
        }
    }

    // Turns the scores of the keys from `first_key` on into weights. `key_of` says which of them this thread has at
    // column pair n. A peak is raised, and the sums shrunk, only when weights would pass 256, which is seldom.
    template <int N, int PARTS, typename Keys>
    MEMBER void weigh(float (&scores)[N][4], int first_key, Keys key_of, float scale, u32 (&weights)[N][2], float (&sums)[PARTS][4]) {
        if (first_key + 8 * N - 1 > newest[0] || (WINDOW && first_key < oldest[1]))
            UNROLL for (int at = 0; at < 4 * N; at++) {
                const int key = first_key + key_of(at / 4) + at % 2, half = at / 2 % 2;
                if (key > newest[half] || (WINDOW && key < oldest[half])) scores[at / 4][at % 4] = MINUS_INFINITY;
            }
        float tops[2];
        UNROLL for (int half = 0; half < 2; half++) {
            tops[half] = fmaxf(scores[0][2 * half], scores[0][2 * half + 1]);
            UNROLL for (int n = 1; n < N; n++) tops[half] = fmaxf(tops[half], fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
            tops[half] *= scale;
        }
        if (__any_sync(WHOLE_WARP, tops[0] > peaks[0] + 8 || tops[1] > peaks[1] + 8))
            UNROLL for (int half = 0; half < 2; half++) {
                const float peak = fmaxf(peaks[half], quad_max(tops[half])), shrink = exp2f(peaks[half] - peak);
                peaks[half] = peak, totals[half] *= shrink;
                UNROLL for (int part = 0; part < PARTS; part++) sums[part][2 * half] *= shrink, sums[part][2 * half + 1] *= shrink;
            }
        UNROLL for (int at = 0; at < 2 * N; at++) {
            const int half = at % 2;
            const float first = exp2f(scores[at / 2][2 * half] * scale - peaks[half]);
            const float second = exp2f(scores[at / 2][2 * half + 1] * scale - peaks[half]);
            totals[half] += first + second, weights[at / 2][half] = to_halves(first, second);
        }
    }

    template <int PARTS> MEMBER void finish(const PromptTile &tile, int first, const float (&sums)[PARTS][4], BufferView out) const {
        UNROLL for (int half = 0; half < 2; half++) {
            const float inverse = 1 / quad_sum(totals[half]);
            if (tile.query(first, half) >= tile.queries) continue;
            const int row = tile.first_row + tile.later(first, half), start = tile.head(first, half) * HEAD_SIZE + threadIdx.x % 4 * 2;
            UNROLL for (int part = 0; part < PARTS; part++)
                out.as(out.layout == FLOATS ? FLOATS : HALVES).store_two(row, start + 8 * part, sums[part][2 * half] * inverse, sums[part][2 * half + 1] * inverse);
        }
    }
};

// What the kernels of training share. training_abi.py mirrors these structs, and graph/training_ops.py has the ops.
// A thread takes VECTOR consecutive values. cuBLAS's operands are BF16, or F32 if OPERAND_BYTES says so.

struct View {
    float *data;  // null for a view that is left out
    int stride, size, groups, step, adds;

    MEMBER float *cell(int row, int group = 0) const { return data + (u64)row * stride + group * step; }
};

#define EACH(i) UNROLL for (int i = 0; i < VECTOR; i++)

struct alignas(4 * VECTOR) Floats {
    float v[VECTOR];
};

DEVICE Floats get(View view, int row, int group, int at, float missing = 0) {
    if (view.data) return *(const Floats *)(view.cell(row, group) + at);
    Floats same;
    EACH(i) same.v[i] = missing;
    return same;
}

DEVICE void put(View view, int row, int group, int at, Floats values) {
    Floats *to = (Floats *)(view.cell(row, group) + at);
    if (view.adds) {
        const Floats old = *to;
        EACH(i) values.v[i] += old.v[i];
    }
    *to = values;
}

#if OPERAND_BYTES == 2
typedef u16 Operand;
// To the nearest, ties to even. The card's own NaN would carry into the sign.
DEVICE Operand to_operand(float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float Operand;
DEVICE Operand to_operand(float x) { return x; }
#endif

template <int COUNT> struct alignas(COUNT * OPERAND_BYTES > 16 ? 16 : COUNT * OPERAND_BYTES) Operands {
    Operand v[COUNT];
};

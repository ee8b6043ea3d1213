// What staged_matmul.cu and hopper_matmul.cu share.
// A thread's two sums of a tile, which are eight rows apart.
DEVICE void store_two_rows(float *to, float upper, float lower, bool has_lower, int epilogue) {
    if (epilogue == ACCUMULATE) {  // nobody else adds, but this need not wait for a load
        atomicAdd(to, upper);
        if (has_lower) atomicAdd(to + 8, lower);
    } else {
        to[0] = upper;
        if (has_lower) to[8] = lower;
    }
}


// The sum of a value from every thread. A barrier must lie between two calls. THREADS is a power of two.
shared float partial_sums[THREADS];

float workgroup_sum(float x) {
#ifdef SUBGROUPS
    x = subgroupAdd(x);
    if (subgroupElect()) partial_sums[gl_SubgroupID] = x;
    barrier();
    float total = 0;
    for (uint part = 0; part < gl_NumSubgroups; part++) total += partial_sums[part];
    return total;
#else
    partial_sums[THREAD] = x;
    barrier();
    for (uint reach = THREADS / 2; reach > 0; reach /= 2) {
        if (THREAD < reach) partial_sums[THREAD] += partial_sums[THREAD + reach];
        barrier();
    }
    return partial_sums[0];
#endif
}

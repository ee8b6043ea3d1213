// Which experts each row goes to, and the sum of their results. See routing.cuh.
//
// Job USED * row + rank is a row on its rank-th best expert. An expert group is up to `group_size` jobs of one expert,
// which one block of experts.cu multiplies together. No result depends on the group that a job lands in.

constexpr int ROUTE_THREADS = 1024;

// A warp does a row.
KERNEL(128) route(Router router, StepData step, float *routes) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.x * 4 + threadIdx.x / 32;
    if (row < step.sizes->rows) route_row(router, step, row, routes + row * ROUTES_WIDTH);
}

// One block. With scores, it first does what `route` does, which spares a launch; it then needs a warp for each row.
// `groups` becomes their count, then each one's expert as `routes` and as `layer_routes` name it (see ExpertFfn).
// `members` is [groups][group_size] jobs, or -1.
KERNEL(ROUTE_THREADS) group_jobs(Router router, StepData step, float *routes, const float *layer_routes, int group_size,
                                 int2 *groups, int *members) {
    let_next_kernel_start();
    __shared__ int counts[EXPERTS], group_count;
    const int rows = step.sizes->rows;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counts[expert] = 0;
    if (threadIdx.x == 0) group_count = 0;
    wait_for_inputs();
    if (const int row = threadIdx.x / 32; router.scores && row < rows) route_row(router, step, row, routes + row * ROUTES_WIDTH);
    __syncthreads();
    auto place_of = [](int job) { return job / USED * ROUTES_WIDTH + job % USED * 2; };
    auto expert_of = [&](int job) { return (int)routes[place_of(job)]; };
    for (int job = threadIdx.x; job < rows * USED; job += blockDim.x) atomicAdd(counts + expert_of(job), 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) {
        const int count = counts[expert], needed = (count + group_size - 1) / group_size;
        if (!count) continue;
        const int first = atomicAdd(&group_count, needed);
        for (int group = first; group < first + needed; group++) groups[1 + group] = make_int2(expert, expert);
        for (int member = count; member < needed * group_size; member++) members[first * group_size + member] = -1;
        counts[expert] = first * group_size;  // from here on, where the expert's next job goes
    }
    __syncthreads();
    for (int job = threadIdx.x; job < rows * USED; job += blockDim.x) {
        const int member = atomicAdd(counts + expert_of(job), 1);
        members[member] = job;
        if (layer_routes && member % group_size == 0) groups[1 + member / group_size].y = layer_routes[place_of(job)];
    }
    if (threadIdx.x == 0) groups[0].x = group_count;
}

// Grid: (columns, rows).
KERNEL(256) mix(const float *results, const float *routes, const float *shared, StepData step, float *out, int width,
                int accumulate) {
    let_next_kernel_start();
    wait_for_inputs();
    const u64 row = blockIdx.y, column = blockIdx.x * 256 + threadIdx.x;
    if (row >= step.sizes->rows || column >= width) return;
    routes += row * ROUTES_WIDTH;
    float sum = GATES_SHARED ? routes[2 * USED] * shared[row * width + column] : 0;
    UNROLL for (int rank = 0; rank < USED; rank++) sum += routes[2 * rank + 1] * results[(row * USED + rank) * width + column];
    out[row * width + column] = accumulate ? out[row * width + column] + sum : sum;
}

// See cpu/handoff.py.
struct Exchange {
    volatile int *done, *arrived;
    float *x, *routes;
    const volatile float *sums;
};

// Hands rows to the CPU. With scores, it first does what `route` does. A block does a row.
KERNEL(512) send_to_host(Router router, StepData step, float *routes, BufferView x, Exchange exchange, int turn) {
    let_next_kernel_start();
    const int row = blockIdx.x;
    wait_for_inputs();
    if (row >= step.sizes->rows) return;
    if (threadIdx.x < 32) {
        if (router.scores) route_row(router, step, row, routes + row * ROUTES_WIDTH);
        __syncwarp();
        for (int at = threadIdx.x; at < 2 * USED; at += 32) exchange.routes[row * 2 * USED + at] = routes[row * ROUTES_WIDTH + at];
    } else {
        _Pragma("unroll 5") for (int at = threadIdx.x - 32; at < x.width; at += blockDim.x - 32) exchange.x[row * x.width + at] = x.value(row, at);
    }
    __syncthreads();
    if (threadIdx.x) return;
    __threadfence_system();
    exchange.arrived[row] = turn;
}

// Waits for the CPU's sums, and does the rest of `mix`. Grid: (columns, rows).
KERNEL(1024) mix_from_host(Exchange exchange, int turn, const float *routes, const float *shared, StepData step, float *out,
                           int width, int accumulate) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.y, column = blockIdx.x * 1024 + threadIdx.x, at = row * width + column;
    if (row >= step.sizes->rows) return;
    const float rest = column >= width ? 0 : (accumulate ? out[at] : 0) + (GATES_SHARED ? routes[row * ROUTES_WIDTH + 2 * USED] * shared[at] : 0);
    if (threadIdx.x == 0) {
        while (*exchange.done < turn) {}
        __threadfence_system();
    }
    __syncthreads();
    if (column < width) out[at] = rest + exchange.sums[at];
}

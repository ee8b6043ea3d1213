// What the kernels for Hopper's warpgroup instructions share.

// A barrier in shared memory, whose phase flips each time that all have arrived and all promised bytes have come.
struct Barrier {
    u64 state;

    MEMBER u32 address() { return __cvta_generic_to_shared(this); }
    MEMBER void prepare(int arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)); }
    MEMBER void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }
    MEMBER void arrive_with_copy(u32 to, const u8 *from, int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(to), "l"(from), "r"(bytes), "r"(address()) : "memory");
    }
    MEMBER void wait(int phase) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                     ::"r"(address()), "r"(phase % 2) : "memory");
    }
};

// Before the first of some warpgroup products; after the last; and to wait for such groups of them.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int RUNNING> DEVICE void finish_all_but() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory"); }

// Lets copies and products see what this thread has written to shared memory.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The rotation of kv_cache/quantization.py. A workgroup has a thread for each value of a head.
shared float exchanged[THREADS];

// Every thread calls these. Those past the head's end hold nothing.
void share(float x) {
    barrier();
    exchanged[THREAD] = x;
    barrier();
}

float flip_sign(float x, uint number) {
    const uint seed = 256 * number + THREAD;
    return (seed * seed * 0x9E3779B1u >> 31 == 1 ? -x : x) * inversesqrt(float(HEAD_SIZE & (~HEAD_SIZE + 1)));
}

float hadamard(float x) {
    for (uint gap = 1; (HEAD_SIZE & gap) == 0; gap *= 2) {
        share(x);
        x = exchanged[THREAD ^ gap] + ((THREAD & gap) != 0 ? -x : x);
    }
    return x;
}

float rotate(float x, uint number) { return hadamard(flip_sign(x, number)); }

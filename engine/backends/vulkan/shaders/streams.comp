#version 450
// The ops of graph/stream_ops.py. A workgroup does a row or, to gate, one of its streams. Grid: (1 or streams, rows).
#include "common.glsl"
#include "sum.glsl"

const uint WEIGH = 0, READ = 1, WRITE = 2, GATE = 3, STREAMS = 4;
layout(constant_id = 1) const uint FUNCTION = WEIGH;

layout(push_constant) uniform Arguments {
    Floats4 x;        // to weigh and to read, the streams
    Floats4 weights;  // to gate, the queries
    OutFloats4 result;
    Floats scale;
    Floats4 base;
    uint quads, weights_width, iterations;  // the first is one stream's
    bool mixes;
    float epsilon, floor_;
};

void weigh(uint row) {
    float squares = 0;
    for (uint quad = row * STREAMS * quads + THREAD; quad < (row + 1) * STREAMS * quads; quad += THREADS) squares += dot(x.at[quad], x.at[quad]);
    const float norm = inversesqrt(workgroup_sum(squares) / (4 * STREAMS * quads) + epsilon);
    if (THREAD > 0) return;
    const uint start = row * quads_in_row(weights_width);
    vec4 m[2 + STREAMS];
    for (uint part = 0; part < weights_width / 4; part++) m[part] = scale.at[min(part, 2)] * result.at[start + part] * norm + base.at[part];
    result.at[start] = sigmoid(m[0]) + floor_;
    if (weights_width == STREAMS) return;
    result.at[start + 1] = 2 * sigmoid(m[1]);
    vec4 c[STREAMS];
    UNROLL for (uint s = 0; s < STREAMS; s++) {
        c[s] = exp(m[2 + s] - max(max(m[2 + s].x, m[2 + s].y), max(m[2 + s].z, m[2 + s].w)));
        c[s] = c[s] / dot(c[s], vec4(1)) + floor_;
    }
    for (uint turn = 1; turn < 2 * iterations; turn++) {
        const vec4 columns = c[0] + c[1] + c[2] + c[3];
        UNROLL for (uint s = 0; s < STREAMS; s++) c[s] /= (turn % 2 == 1 ? columns : vec4(dot(c[s], vec4(1)))) + floor_;
    }
    UNROLL for (uint s = 0; s < STREAMS; s++) result.at[start + 2 + s] = c[s];
}

void gate(uint row) {
    const uint start = (row * STREAMS + gl_WorkGroupID.x) * quads;
    float s = 0;
    for (uint quad = THREAD; quad < quads; quad += THREADS) s += dot(result.at[start + quad], weights.at[start + quad]);
    s = workgroup_sum(s) * inversesqrt(4. * quads);
    const float share = sigmoid(sign(s) * sqrt(-at_most(vec4(-abs(s)), -1e-6).x));
    for (uint quad = THREAD; quad < quads; quad += THREADS) result.at[start + quad] = share * x.at[row * quads + quad];
}

void main() {
    const uint row = gl_WorkGroupID.y, given = row * quads_in_row(weights_width), first = row * STREAMS * quads;
    if (FUNCTION == WEIGH) weigh(row);
    if (FUNCTION == GATE) gate(row);
    for (uint quad = THREAD; FUNCTION == READ && quad < quads; quad += THREADS) {
        const mat4 streams = mat4(x.at[first + quad], x.at[first + quads + quad], x.at[first + 2 * quads + quad], x.at[first + 3 * quads + quad]);
        result.at[row * quads + quad] = streams * (IS_NULL(weights) ? vec4(1. / STREAMS) : weights.at[given]);
    }
    for (uint quad = THREAD; FUNCTION == WRITE && quad < quads; quad += THREADS) {
        const vec4 b = mixes ? weights.at[given + 1] : 2 * sigmoid(weights.at[given + weights_width / 4 - 1]);
        vec4 old[STREAMS];
        UNROLL for (uint s = 0; s < STREAMS; s++) old[s] = result.at[first + s * quads + quad];
        UNROLL for (uint t = 0; t < STREAMS; t++) {
            vec4 sum = b[t] * x.at[row * quads + quad];
            UNROLL for (uint s = 0; s < STREAMS; s++) sum += (mixes ? weights.at[given + 2 + s][t] : float(s == t)) * old[s];
            result.at[first + t * quads + quad] = sum;
        }
    }
}

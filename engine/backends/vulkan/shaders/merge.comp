#version 450
// Joins the parts that attention's splits left (queries.glsl). Grid: (quads of a row, rows).
#include "common.glsl"
#include "output.glsl"

layout(push_constant) uniform Arguments {
    Output target;
    Rows rows;
    Floats4 parts;
    Floats sink_logits;  // may be null
    uint head_quads, splits;
};

vec4 compute(uint row, uint quad) {
    const uint stride = head_quads + 1;
    const uint start = (row * (target.width / 4 / head_quads) + quad / head_quads) * splits * stride;
    vec4 sum = vec4(0);
    if (rows.at[row].position != UNUSED) {
        const vec4 first = parts.at[start + head_quads];
        float best = first.x, total = 0;
        if (!IS_NULL(sink_logits)) best = sink_logits.at[quad / head_quads], total = 1;
        for (uint split = 0; split < uint(first.z); split++) {
            const vec4 summary = parts.at[start + split * stride + head_quads];
            const float better = max(best, summary.x), kept = exp(best - better), weight = exp(summary.x - better);
            sum = sum * kept + weight * parts.at[start + split * stride + quad % head_quads];
            total = total * kept + weight * summary.y, best = better;
        }
        sum /= total;
    }
    return sum;
}

// These are means of cached values, which are within F16's range.
void main() {
    const uint row = gl_WorkGroupID.y, quad = gl_GlobalInvocationID.x;
    emit(target, row, quad, compute(row, min(quad, ceil_div(target.width, 4) - 1)));
    if (OPERAND == HALVES && quad == 0) target.units.at[row] = 1;
}

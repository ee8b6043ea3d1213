// What the three matrix products share. A token is a row of activations, and a row is one of the matrix.
// With EXPERTS, a token is a pair of an activation row and one of its experts, each of which has a matrix of its own.
#include "formats.glsl"

layout(constant_id = 1) const bool EXPERTS = false;

layout(push_constant) uniform Arguments {
    Words weights;   // tiles or, with EXPERTS, a table of each one's address
    Words grid;      // of the format, if it has one
    Floats2 affine;  // each row's scale and bias, if any; with EXPERTS, [expert][row]
    Words4 x;        // F32, or one of output.glsl's operands
    OutFloats result;
    Words routing;  // the routes (see Route in ops.py) for matvec.comp, and gather.comp's lists for the others
    Floats units;   // of each row of x, if that is HALVES
    Floats layer_routes;  // name the experts for `affine`: see ExpertFfn in ops.py
    uint rows, groups, tokens, result_stride;
    uint sharing;  // this many consecutive tokens read the same row of x
    uint used;     // and this many belong to one row of the step
    uint routes_stride;
    bool accumulate;
};

Words matrix_of(uint expert) { return EXPERTS ? Words(Words2(weights).at[expert]) : weights; }
uint routed_expert(Floats routes, uint token) { return uint(routes.at[token / used * routes_stride + token % used * 2]); }
uint input_of(uint token) { return EXPERTS ? token / sharing : token; }

// For the tiled products, whose grid is (blocks of tokens, blocks of rows, experts).
uint list_start() { return gl_WorkGroupID.z * (tokens + 1); }
uint listed_tokens() { return EXPERTS ? routing.at[list_start()] : tokens; }
uint listed_token(uint index) { return EXPERTS ? routing.at[list_start() + 1 + index] : index; }

void store(uint token, uint row, float sum) {
    if (!IS_NULL(affine)) {
        const vec2 own = affine.at[EXPERTS ? routed_expert(layer_routes, token) * rows + row : row];
        sum = sum * own.x + own.y;
    }
    const uint index = token * result_stride + row;
    result.at[index] = accumulate ? result.at[index] + sum : sum;
}

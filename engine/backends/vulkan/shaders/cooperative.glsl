// Cooperative matrices: F16 factors and F32 sums, in fragments of M by K times K by N.
// Pipelines that use them fix the subgroup size.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

layout(constant_id = 40) const uint M = 16;
layout(constant_id = 41) const uint N = 16;
layout(constant_id = 42) const uint K = 16;
layout(constant_id = 43) const uint SUBGROUP_SIZE = 32;

#define Left coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

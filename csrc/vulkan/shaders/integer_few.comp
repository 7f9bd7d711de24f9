#version 460
// The product for a few tokens, in integers.
#extension GL_EXT_integer_dot_product : require
#define INTEGER_DOTS
#include "few.glsl"

#version 460
// The product for a few tokens, in floats.
#include "few.glsl"

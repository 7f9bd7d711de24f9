// The sum of one value from each thread of a workgroup, whose size is a power of two.
shared float addends[gl_WorkGroupSize.x];

float workgroup_sum(float value) {
  const uint thread = gl_LocalInvocationID.x;
  barrier();  // an earlier sum may still be read
  addends[thread] = value;
  [[unroll]] for (uint distance = gl_WorkGroupSize.x / 2; distance > 0; distance /= 2) {
    barrier();
    if (thread < distance) addends[thread] += addends[thread + distance];
  }
  barrier();
  return addends[0];
}

// An overflowed sum would scale the row to zeros in silence; infinity stays visible.
float rms_scale(float own_squares, uint width, float epsilon) {
  const float mean = workgroup_sum(own_squares) / width;
  return isinf(mean) ? mean : inversesqrt(mean + epsilon);
}

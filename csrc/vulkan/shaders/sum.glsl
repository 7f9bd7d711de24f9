// Folds one value from each thread of a workgroup, whose size is a power of two.
shared float folded[gl_WorkGroupSize.x];

float workgroup_fold(float value, bool largest) {
  barrier();  // an earlier result may still be read
  folded[THREAD] = value;
  [[unroll]] for (uint distance = gl_WorkGroupSize.x / 2; distance > 0; distance /= 2) {
    barrier();
    if (THREAD < distance) {
      const float other = folded[THREAD + distance];
      folded[THREAD] = largest ? max(folded[THREAD], other) : folded[THREAD] + other;
    }
  }
  barrier();
  return folded[0];
}

float workgroup_sum(float value) { return workgroup_fold(value, false); }

// An overflowed sum would scale the row to zeros in silence; infinity stays visible.
float rms_scale(float own_squares, uint width, float epsilon) {
  const float mean = workgroup_sum(own_squares) / width;
  return isinf(mean) ? mean : inversesqrt(mean + epsilon);
}

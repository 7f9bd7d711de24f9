// Writes activations as floats and as blocks, whose codes are those that the CPU would give them.
shared uint block_sizes[gl_WorkGroupSize.x];
shared int block_sums[gl_WorkGroupSize.x];

uint significand(float value) { return floatBitsToUint(value) & 0x7FFFFF | 0x800000; }

// 127 / largest, correctly rounded, which a device's division need not be.
float inverse_of(float largest) {
  const uint divisor = significand(largest);
  const uint doubled = divisor > 127U << 17 ? 1 : 0;
  uint rest = (127U << (17 + doubled)) - divisor;
  uint quotient = 1;
  UNROLLED(step, 3) {
    quotient = quotient << 8 | (rest << 8) / divisor;
    rest = (rest << 8) % divisor;
  }
  const uint exponent = 2 * 127 + 6 - doubled - (floatBitsToUint(largest) >> 23);
  return uintBitsToFloat((exponent - 1 << 23) + (quotient + 1 >> 1));
}

// The CPU rounds the exact product. Where the rounded one is a tie, the exact one's low bits tell
// on which side it lies.
int code_of(float value, float inverse) {
  precise const float size = abs(value) * inverse;
  const int excess = fract(size) == 0.5 ? int(significand(value) * significand(inverse)) : 0;
  const int code = int(roundEven(size + 0.25 * sign(excess)));
  return value < 0 ? -code : code;
}

// Every thread must call this, with consecutive quads from a multiple of 8 on.
void put(Target target, uint row, uint quad, vec4 values, bool is_inside) {
  if (is_inside && is_given(target.floats)) {
    Quads(target.floats).at[row * target.stride / 4 + quad] = values;
  }
  if (!is_given(target.blocks)) return;
  // Compared as integers, NaN is the largest size, so it reaches the scale and is not lost.
  const uvec4 sizes = floatBitsToUint(values) & 0x7FFFFFFF;
  block_sizes[THREAD] = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
  barrier();
  uint largest_bits = 0;
  UNROLLED(other, 8) largest_bits = max(largest_bits, block_sizes[THREAD / 8 * 8 + other]);
  const float largest = uintBitsToFloat(largest_bits);
  ivec4 codes = ivec4(0);
  if (largest_bits > (127 - 120) << 23 && is_finite(largest)) {
    const float inverse = inverse_of(largest);
    UNROLLED(i, 4) codes[i] = code_of(values[i], inverse);
  }
  block_sums[THREAD] = codes.x + codes.y + codes.z + codes.w;
  barrier();
  if (!is_inside) return;
  const uint block = row * target.block_row_bytes + quad / 8 * kBlockBytes;
  Words(target.blocks).at[block / 4 + quad % 8] = packed_bytes(codes);
  if (quad % 8 != 0) return;
  ivec2 halves = ivec2(0);
  UNROLLED(other, 8) halves[other / 4] += block_sums[THREAD + other];
  Quads(target.blocks).at[block / 16 + 2] = vec4(1, halves, 0) * (largest / 127);
}

// Products of float formats with float32 activations. Each output is one chain of fused
// multiply-adds from the first column to the last, however many rows and tokens run beside it.
#include "kernels/formats/floats.h"
#include "kernels/table.h"

namespace moe::kernels::MOE_ISA {
namespace {

// With few tokens, more strips keep enough chains in flight to hide the latency of each.
constexpr int strips_for(int tokens) { return tokens <= 2 ? smaller(4, kRowGroup / kLanes) : 2; }

template <class F, int Tokens>
MOE_KERNEL void multiply_rows(const Product& product, int first_row, int first_token) {
  constexpr int kStrips = strips_for(Tokens);
  constexpr int kStepBytes = kBlockBytes<F> * kLanes;
  const size_t strip_bytes = row_bytes<F>(product.columns) * kLanes;
  const float* inputs[Tokens];
  unroll<Tokens>([&](int t) { inputs[t] = input_of<float>(product, first_token + t); });

  for (int row = first_row; row < first_row + kRowGroup; row += kStrips * kLanes) {
    const uint8_t* weights = block_at<F>(product.weights, product.columns, row, 0).bytes;
    Prefetcher ahead(weights + kStrips * strip_bytes);
    F32 sums[kStrips][Tokens] = {};
    for (int column = 0; column < product.columns; column += F::kWeights) {
      ahead.advance<kStrips * kStepBytes>();
      unroll<F::kWeights>([&](int index) {
        F32 widened[kStrips];
        unroll<kStrips>([&](int s) { widened[s] = F::weight({weights + s * strip_bytes}, index); });
        unroll<Tokens>([&](int t) {
          const F32 input = splat(inputs[t][column + index]);
          unroll<kStrips>([&](int s) { sums[s][t] = fma(widened[s], input, sums[s][t]); });
        });
      });
      weights += kStepBytes;
    }
    unroll<Tokens>([&](int t) {
      float* outputs = output_of(product, first_token + t, row);
      unroll<kStrips>([&](int s) { store(outputs + s * kLanes, sums[s][t]); });
    });
  }
}

template <class F>
void multiply_floats(const Product& product) {
  for (int row = 0; row < product.rows; row += kRowGroup) {
    in_even_runs<kFloatTokens>(product.tokens, [&](int first, auto tokens) {
      multiply_rows<F, tokens>(product, row, first);
    });
  }
}

template <class F>
void read_float_row(const uint8_t* weights, int columns, int row, float* values) {
  for (int column = 0; column < columns; ++column) {
    const Block block = block_at<F>(weights, columns, row, column);
    values[column] = F::weight(block, column % F::kWeights)[row % kLanes];
  }
}

template <class F>
constexpr Format float_format() {
  return {F::kName,      F::kWeights,        kBlockBytes<F>,   false,
          interleave<F>, multiply_floats<F>, read_float_row<F>};
}

}  // namespace

std::span<const Format> float_formats() {
  static constexpr Format kFormats[] = {
      float_format<Float32>(),
      float_format<Float16>(),
      float_format<Bfloat16>(),
  };
  return kFormats;
}

}  // namespace moe::kernels::MOE_ISA

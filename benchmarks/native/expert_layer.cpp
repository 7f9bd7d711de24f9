// bench_expert_layer THREADS [ISA [RUNS]] runs one layer of Experts at Qwen3.8's shape, with random
// weights and routes, and fails if its results are wrong. Each time is the median of RUNS.
//
// Grouped, each Expert takes all of its tokens at once. Ungrouped, the tokens go one by one.
#include <cstdio>
#include <cstring>
#include <deque>
#include <numeric>
#include <optional>
#include <string>

#include "layers/feed_forwards/gated_products.h"
#include "random_weights.h"
#include "timing.h"

namespace {

using namespace moe;
using benchmarks::median;
using benchmarks::seconds_of;

constexpr int kExperts = 512;
constexpr int kHidden = 2560;
constexpr int kWidth = 640;
constexpr int kTopK = 10;
constexpr int kMostTokens = 16;
constexpr int kDefaultRuns = 21;

using Choices = std::vector<std::vector<int>>;  // the Experts of each token

std::vector<double> product(const Matrix& matrix, const std::vector<double>& input) {
  std::vector<double> output(matrix.rows);
  std::vector<float> weights(matrix.columns);
  for (int row = 0; row < matrix.rows; ++row) {
    matrix.read_row(row, weights.data());
    output[row] = std::inner_product(weights.begin(), weights.end(), input.begin(), 0.0);
  }
  return output;
}

class Layer {
 public:
  Layer(const Compute& compute, const char* up_format, const char* down_format)
      : compute_(compute), scratch_(size_t{64} << 20) {
    const Matrix up{find_format(compute.kernels, up_format), kWidth, kHidden};
    const Matrix down{find_format(compute.kernels, down_format), kHidden, kWidth};
    const tests::BlockPool up_pool(*up.format, random_);
    const tests::BlockPool down_pool(*down.format, random_);
    Arena weights(weights_.emplace(kExperts * (2 * up.bytes() + down.bytes())).data());
    const auto linear = [&](const Matrix& shape, const tests::BlockPool& pool) {
      Matrix& matrix = matrices_.emplace_back(shape);
      tests::interleave(matrix, pool.stored(kWidth * kHidden, random_), {},
                        weights.take<uint8_t>(shape.bytes()));
      return Linear{&matrix};
    };
    for (int expert = 0; expert < kExperts; ++expert) {
      experts_.push_back({linear(up, up_pool), linear(up, up_pool), linear(down, down_pool)});
    }

    Arena arena(scratch_.data());
    input_ = Activations(arena, kMostTokens, kHidden);
    slots_ = Rows(arena, kMostTokens * kTopK, kHidden);
    products_.take_scratch(arena, {kHidden, kMostTokens * kTopK, compute.pool.size()}, kWidth,
                           kHidden, {.blocks = true});
    for (int token = 0; token < kMostTokens; ++token) {
      const auto values = tests::normal_values(kHidden, 1 / std::sqrt(1.0F * kHidden), random_);
      std::copy(values.begin(), values.end(), input_.floats[token]);
    }
  }

  Choices route(int tokens, bool shared) {
    std::vector<int> all(kExperts);
    std::iota(all.begin(), all.end(), 0);
    Choices choices(tokens);
    for (std::vector<int>& chosen : choices) {
      std::sample(all.begin(), all.end(), std::back_inserter(chosen), kTopK, random_);
    }
    return shared ? Choices(tokens, choices[0]) : choices;
  }

  // The mean of each token's Experts.
  std::vector<float> run(const Choices& choices, bool grouped) const {
    const int tokens = static_cast<int>(choices.size());
    std::vector<float> outputs(tokens * kHidden);
    for (int first = 0; first < tokens; first += grouped ? tokens : 1) {
      run_together(choices, first, grouped ? tokens : first + 1, outputs);
    }
    return outputs;
  }

  // Against the dequantized weights, in double precision.
  double cosine(const std::vector<int>& chosen, int token, const float* output) const {
    const std::vector<double> input(input_.floats[token], input_.floats[token] + kHidden);
    std::vector<double> sum(kHidden);
    for (const int expert : chosen) {
      std::vector<double> hidden = product(*experts_[expert].gate.weight, input);
      const std::vector<double> up = product(*experts_[expert].up.weight, input);
      for (int i = 0; i < kWidth; ++i) hidden[i] *= up[i] / (1 + std::exp(-hidden[i]));
      const std::vector<double> down = product(*experts_[expert].down.weight, hidden);
      for (int i = 0; i < kHidden; ++i) sum[i] += down[i];
    }
    const auto dot = [](const auto* a, const auto* b) {
      return std::inner_product(a, a + kHidden, b, 0.0);
    };
    return dot(sum.data(), output) / std::sqrt(dot(sum.data(), sum.data()) * dot(output, output));
  }

 private:
  void run_together(const Choices& choices, int first, int end, std::vector<float>& outputs) const {
    std::vector<std::pair<int, int32_t>> pairs;
    for (int token = first; token < end; ++token) {
      compute_.kernels.quantize(input_.floats[token], kHidden, input_.quantized(token));
      for (const int expert : choices[token]) pairs.emplace_back(expert, token);
    }
    std::sort(pairs.begin(), pairs.end());
    int32_t tokens[kMostTokens * kTopK];
    std::vector<Route> routes;
    for (int slot = 0; const auto& [expert, token] : pairs) {
      if (routes.empty() || routes.back().weights != &experts_[expert]) {
        routes.push_back({&experts_[expert], {slot, 0, tokens}});
      }
      ++routes.back().tokens.count;
      tokens[slot++] = token;
    }
    products_.run(compute_, input_, routes, slots_);
    for (size_t slot = 0; slot < pairs.size(); ++slot) {
      compute_.kernels.add_scaled(&outputs[tokens[slot] * kHidden], slots_[slot], 1.0F / kTopK,
                                  kHidden);
    }
  }

  Compute compute_;
  tests::Random random_{1};
  platform::Memory scratch_;
  std::optional<platform::Memory> weights_;
  std::deque<Matrix> matrices_;
  std::vector<FeedForward> experts_;
  Activations input_;
  Rows slots_;
  GatedProducts products_;
};

bool measure(const Compute& compute, const char* up_format, const char* down_format, int runs) {
  Layer layer(compute, up_format, down_format);
  // Each run takes new routes, so its Experts come from memory and not from the cache.
  const auto milliseconds = [&](int tokens, bool shared, bool grouped) {
    const Choices choices = layer.route(tokens, shared);
    return 1e3 * seconds_of([&] { layer.run(choices, grouped); });
  };
  std::printf("%-8s+ %-7s", up_format, down_format);
  std::vector<double> grouped(runs);
  std::vector<double> ungrouped(runs);
  for (const int tokens : {1, 4, 8, 16}) {
    for (double& run : grouped) run = milliseconds(tokens, false, true);
    std::printf("%7.2f", median(grouped));
  }
  for (int run = 0; run < runs; ++run) {
    grouped[run] = milliseconds(kMostTokens, true, true);
    ungrouped[run] = milliseconds(kMostTokens, true, false);
  }

  bool same = true;
  double least_cosine = 1;
  for (const bool shared : {false, true}) {
    const Choices choices = layer.route(kMostTokens, shared);
    const std::vector<float> outputs = layer.run(choices, true);
    const std::vector<float> alone = layer.run(choices, false);
    same = same &&
           std::ranges::equal(std::as_bytes(std::span(outputs)), std::as_bytes(std::span(alone)));
    for (const int token : {0, 5, 10, 15}) {
      least_cosine =
          std::min(least_cosine, layer.cosine(choices[token], token, &outputs[token * kHidden]));
    }
  }
  std::printf("%9.2f%11.2f%7.2f%10.6f  %s\n", median(grouped), median(ungrouped),
              median(ungrouped) / median(grouped), least_cosine, same ? "same" : "DIFFER");
  return same && least_cosine >= 0.9999;
}

}  // namespace

int main(int count, char** arguments) {
  ThreadPool pool(count > 1 ? std::stoi(arguments[1]) : 1);
  const auto* table =
      count > 2 ? kernels::find_kernels(arguments[2]) : kernels::available().front();
  if (table == nullptr) return std::puts("this CPU lacks that instruction set"), 1;
  const int runs = count > 3 ? std::stoi(arguments[3]) : kDefaultRuns;
  if (runs < 1) return std::puts("RUNS must be at least 1"), 1;
  std::printf("%s, %d threads; milliseconds a layer\n", table->isa, pool.size());
  std::puts("                  tokens with their own routes    16 tokens, shared routes");
  std::puts(
      "gate/up + down         1      4      8     16  grouped  ungrouped   gain    cosine  bits");
  constexpr const char* kPairs[][2] = {
      {"IQ2_XXS", "Q2_0"}, {"IQ2_S", "Q2_0"},     {"IQ2_XXS", "IQ4_NL"}, {"IQ2_S", "IQ4_NL"},
      {"IQ2_S", "Q5_0"},   {"IQ3_XXS", "IQ4_NL"}, {"IQ4_XS", "IQ4_NL"},
  };
  bool right = true;
  for (const auto& [up, down] : kPairs) right = measure({*table, pool}, up, down, runs) && right;
  return right ? 0 : 1;
}

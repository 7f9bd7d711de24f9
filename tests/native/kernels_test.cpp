// Every instruction set must give the scalar build's bits. The Python tests hold the scalar build
// to independent implementations.
#include <bit>
#include <numeric>

#include "check.h"
#include "random_weights.h"

namespace moe::tests {
namespace {

using kernels::Format;
using kernels::Kernels;
using kernels::kPageTokens;
using kernels::kRowGroup;
using kernels::kSpanTokens;
using kernels::padded;
using kernels::QuantizedBlock;
using Floats = std::vector<float>;

const Kernels& scalar() { return *kernels::available().back(); }

// `compute` gets a table, and a generator that starts alike for each.
template <class Compute>
void compare(const std::string& name, const Compute& compute) {
  const Floats expected = compute(scalar(), Random(1));
  const auto is_usable = [](float value) { return std::isfinite(value) && value != 0; };
  check(std::any_of(expected.begin(), expected.end(), is_usable), name + " computes something");
  const auto same = [](float a, float b) {
    return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) ||
           (std::isnan(a) && std::isnan(b));
  };
  for (const Kernels* table : kernels::available().first(kernels::available().size() - 1)) {
    const Floats actual = compute(*table, Random(1));
    check(std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(), same),
          name + " on " + table->isa + " equals scalar");
  }
}

// Rows, and products for every count of tokens that has a path of its own.
Floats products(const Kernels& table, const Format& format, int columns, const BlockPool& pool,
                Random& random) {
  constexpr int kTokens = 19;
  Matrix matrix{&format, kRowGroup - 3, columns};
  const platform::Memory memory(matrix.bytes());
  const auto stored = pool.stored(static_cast<size_t>(matrix.rows) * columns, random);
  interleave(matrix, stored, random_scales(matrix, random), memory.data());

  Floats results(static_cast<size_t>(matrix.rows) * columns);
  for (int row = 0; row < matrix.rows; ++row) matrix.read_row(row, &results[row * columns]);

  Floats inputs = normal_values(kTokens * columns, 1, random);
  std::fill_n(inputs.begin(), columns, -3.0F);  // every code at its limit
  std::vector<QuantizedBlock> blocks(inputs.size() / QuantizedBlock::kWidth);
  table.quantize(inputs.data(), kTokens * columns, blocks.data());
  int32_t order[kTokens];
  std::iota(std::rbegin(order), std::rend(order), 0);

  for (const int tokens : {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, kTokens}) {
    Floats outputs(tokens * kRowGroup);
    const void* input = format.quantized_input ? static_cast<void*>(blocks.data()) : inputs.data();
    format.multiply({
        .weights = matrix.data,
        .columns = columns,
        .inputs = static_cast<const uint8_t*>(input),
        .input_bytes = format.quantized_input ? blocks.size() / kTokens * sizeof blocks[0]
                                              : columns * sizeof(float),
        .gather = tokens % 2 == 0 ? order : nullptr,
        .tokens = tokens,
        .outputs = outputs.data(),
        .output_stride = kRowGroup,
    });
    results.insert(results.end(), outputs.begin(), outputs.end());
  }
  return results;
}

void test_format(const Format& reference) {
  Random seeds(2);
  const BlockPool pool(reference, seeds);
  for (const int length : {32, 640, 1408}) {
    const int columns = ((length - 1) / reference.block_weights + 1) * reference.block_weights;
    compare(reference.name + (" by " + std::to_string(columns)), [&](const Kernels& table,
                                                                     Random random) {
      const Format* format = find_format(table, reference.name, reference.scale_columns != 0);
      return products(table, *format, columns, pool, random);
    });
  }
}

Floats row_kernels(const Kernels& table, int width, float size, Random& random) {
  const auto row = [&](float padding) {
    Floats values = normal_values(width, size, random);
    values.resize(padded(width), padding);
    return values;
  };
  const Floats first = row(0);
  const Floats second = row(0);
  const Floats scores = row(-INFINITY);
  Floats results(4 * first.size(), 1);
  const auto part = [&](int index) { return &results[index * first.size()]; };
  table.rms_norm(first.data(), second.data(), width, 1e-6F, part(0));
  table.add_scaled(part(1), first.data(), 0.3F, width);
  table.silu_gate(first.data(), second.data(), width, part(2));
  const float largest = table.maximum(scores.data(), width);
  results.push_back(table.exponentials(scores.data(), width, largest, 0.7F, part(3)));

  std::vector<QuantizedBlock> blocks(first.size() / QuantizedBlock::kWidth);
  table.quantize(first.data(), width, blocks.data());
  for (const QuantizedBlock& block : blocks) {
    results.insert(results.end(), std::begin(block.codes), std::end(block.codes));
    results.insert(results.end(), std::begin(block.scaled_sum), std::end(block.scaled_sum));
  }
  return results;
}

Floats attention(const Kernels& table, const char* dtype, int head_size, Random& random) {
  const kernels::KvFormat& kv = *find_kv_format(table, dtype);
  constexpr int kPages = kSpanTokens / kPageTokens;
  const size_t page_bytes = kernels::kv_head_elements(head_size) * kv.element_bytes;
  const platform::Memory memory(kPages * page_bytes);
  uint8_t* pages[kPages];
  for (int page = 0; page < kPages; ++page) pages[page] = memory.data() + page * page_bytes;
  for (int position = 0; position < kSpanTokens; ++position) {
    // Some values are subnormal in float16.
    const Floats pair = normal_values(2 * head_size, position % 5 == 0 ? 1e-5F : 1, random);
    kv.store(pair.data(), &pair[head_size], head_size, position % kPageTokens,
             pages[position / kPageTokens]);
  }

  Floats results;
  for (const int count : {1, 2, 3, 7, 17}) {
    const Floats values = normal_values(count * head_size, 0.3F, random);
    std::vector<const float*> queries;
    std::vector<int> visible;
    for (int query = 0; query < count; ++query) {
      queries.push_back(&values[query * head_size]);
      visible.push_back(1 + static_cast<int>(random() % kSpanTokens));
    }
    Floats scores(count * kSpanTokens);
    const int stride = kernels::partial_floats(head_size);
    Floats partials(count * stride);
    kv.attend({queries.data(), visible.data(), count, head_size, pages, kPages, 0, scores.data(),
               partials.data()});
    if (count > 1) table.merge_partial(partials.data(), &partials[stride], head_size);
    results.insert(results.end(), partials.begin(), partials.end());
  }
  return results;
}

void test_exp_against_the_c_library() {
  constexpr int kCount = 1 << 16;
  Floats values(kCount);
  Floats results(kCount);
  for (int i = 0; i < kCount; ++i) values[i] = -87 + 175.0F * static_cast<float>(i) / kCount;
  scalar().exponentials(values.data(), kCount, 0, 1, results.data());
  double worst = 0;
  for (int i = 0; i < kCount; ++i) {
    const double exact = std::exp(static_cast<double>(values[i]));
    worst = std::max(worst, std::abs(results[i] - exact) / std::ldexp(1, std::ilogb(exact) - 23));
  }
  check(worst <= 1.5, "exp is within 1.5 units in the last place");
}

}  // namespace

void test_kernels() {
  for (const auto family : scalar().format_families) {
    for (const Format& format : family()) test_format(format);
  }
  for (const int width : {1, 33, 640}) {
    for (const float size : {1e-40F, 1.0F, 60.0F, 1e30F}) {
      compare("a row of " + std::to_string(width), [&](const Kernels& table, Random random) {
        return row_kernels(table, width, size, random);
      });
    }
  }
  for (const char* dtype : {"f16", "bf16", "f32"}) {
    for (const int head_size : {6, 64, 80}) {
      compare(std::string("attention in ") + dtype, [&](const Kernels& table, Random random) {
        return attention(table, dtype, head_size, random);
      });
    }
  }
  test_exp_against_the_c_library();
}

}  // namespace moe::tests

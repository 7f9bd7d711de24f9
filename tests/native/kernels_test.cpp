// Every instruction set must give the scalar build's bits. The Python tests hold the scalar build
// to independent implementations.
#include <bit>
#include <numeric>

#include "check.h"
#include "kernels/hash.h"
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
  Floats results(10 * first.size(), 1);
  const auto part = [&](int index) { return &results[index * first.size()]; };
  table.rms_norm(first.data(), second.data(), width, 1e-6F, part(0));
  table.add_scaled(part(1), first.data(), 0.3F, width);
  table.activate({}, first.data(), second.data(), width, part(2));
  table.activate({7, 1.702F, 1}, first.data(), second.data(), width, part(4));
  table.activate({7, 1, 0, kernels::Gating::kGeluTanh}, first.data(), second.data(), width,
                 part(7));
  table.activate({7, 1, 0, kernels::Gating::kRelu2}, first.data(), nullptr, width, part(8));
  std::copy(first.begin(), first.end(), part(9));
  table.soft_cap(part(9), width, 3);
  table.sigmoid_gate(first.data(), second.data(), width, part(5));
  table.add_products(part(6), first.data(), second.data(), width);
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
  const size_t page_bytes = kv.head_layout(head_size).bytes();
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
    Floats values = normal_values(count * head_size, 0.3F, random);
    std::vector<const float*> queries;
    std::vector<kernels::Visible> visible;
    for (int query = 0; query < count; ++query) {
      queries.push_back(&values[query * head_size]);
      if (kv.encode_query != nullptr) kv.encode_query(&values[query * head_size], head_size);
      const int end = 1 + static_cast<int>(random() % kSpanTokens);
      visible.push_back({query % 2 * static_cast<int>(random() % end), end});
    }
    Floats scores(count * kSpanTokens);
    const int stride = kernels::partial_floats(head_size);
    Floats partials(count * stride);
    kv.attend({queries.data(), visible.data(), count, head_size, pages, kPages, 0, scores.data(),
               partials.data()});
    if (count > 1)
      table.merge_partials(partials.data(), &partials[count / 2 * stride], count / 2, head_size);
    results.insert(results.end(), partials.begin(), partials.end());
  }
  return results;
}

Floats listed_attention(const Kernels& table, const char* dtype, Random& random) {
  constexpr int kKeySize = 96;
  constexpr int kValueSize = 64;
  const kernels::KvFormat& kv = *find_kv_format(table, dtype);
  std::vector<uint8_t> cache(kSpanTokens * kv.row_bytes(kKeySize));
  kv.narrow(normal_values(kSpanTokens * kKeySize, 1, random).data(), kSpanTokens * kKeySize,
            cache.data());
  Floats values = normal_values(kernels::kListQueries * kKeySize, 0.3F, random);
  const float* queries[kernels::kListQueries];
  for (int q = 0; q < kernels::kListQueries; ++q) {
    queries[q] = &values[q * kKeySize];
    if (kv.encode_query != nullptr) kv.encode_query(&values[q * kKeySize], kKeySize);
  }
  const uint8_t* rows[kSpanTokens];
  for (auto& row : rows) row = &cache[random() % kSpanTokens * kv.row_bytes(kKeySize)];

  Floats results;
  Floats scores(kSpanTokens * kernels::kListQueries);
  Floats scratch(kernels::kListScratchFloats);
  for (const auto& [query_count, row_count] : {std::pair(1, 1), {5, 13}, {12, 65}, {16, 256}}) {
    Floats partials(query_count * kernels::partial_floats(kValueSize));
    kv.attend_list({queries, query_count, rows, row_count, kKeySize, scores.data(), scratch.data()},
                   kKeySize - kValueSize, kValueSize, partials.data());
    results.insert(results.end(), partials.begin(), partials.end());
  }
  return results;
}

Floats recurrences(const Kernels& table, Random& random) {
  constexpr int kKeySize = 64;
  Floats state(kKeySize * kRowGroup);
  Floats output(kRowGroup);
  kernels::SoftmaxMean mean{};
  for (int token = 0; token < 9; ++token) {
    const Floats in = normal_values(2 * kKeySize + kRowGroup, 0.2F, random);
    table.delta_rule({state.data(), state.data(), in.data(), &in[kKeySize], &in[2 * kKeySize],
                      output.data(), kKeySize, 0.9F, 0.6F});
    table.add_to_mean(mean, in.data(), output.data());
    const Floats decays = normal_values(kRowGroup, 0.5F, random);
    table.scan({state.data(), state.data(), in.data(), &in[kKeySize], &in[2 * kKeySize],
                decays.data(), output.data(), kKeySize});
    table.add_to_mean(mean, in.data(), output.data());
  }
  state.insert(state.end(), std::begin(mean.total), std::end(mean.total));
  state.insert(state.end(), std::begin(mean.sum), std::end(mean.sum));
  return state;
}

// A float matrix comes out the same from a file that has it transposed.
void test_columns(const Format& format) {
  constexpr int kRows = kRowGroup - 3;
  constexpr int kColumns = 10;
  const size_t bytes = format.block_bytes / format.block_weights;
  std::vector<uint8_t> by_row(kRows * kColumns * bytes);
  std::vector<uint8_t> by_column(by_row.size());
  std::iota(by_row.begin(), by_row.end(), 0);
  for (int i = 0; i < kRows * kColumns; ++i) {
    std::copy_n(&by_row[i * bytes], bytes,
                &by_column[(i % kColumns * kRows + i / kColumns) * bytes]);
  }
  std::vector<uint8_t> expected(format.group_bytes(kColumns));
  std::vector<uint8_t> actual(expected.size(), 1);
  format.interleave({by_row.data(), kRows, kColumns}, expected.data());
  for (const int first : {0, kColumns / 2}) {
    format.interleave_columns(
        {&by_column[first * kRows * bytes], kRows * bytes, kRows, first, kColumns / 2, kColumns},
        actual.data());
  }
  check(actual == expected, std::string(format.name) + " is laid out alike from its columns");
}

// The list may hold a few tokens too many, and never one too few.
void test_contenders(const Kernels& table, float longest_wait) {
  constexpr int kTokens = 5001;
  constexpr float kLeast = 1e-5F;
  Random random(3);
  Floats weights = normal_values(kTokens, 4, random);
  for (float& weight : weights) weight = std::exp(-std::abs(weight) - 4);
  weights.resize(padded(kTokens));
  std::vector<int32_t> listed(weights.size());
  listed.resize(
      table.contenders({weights.data(), kTokens, kLeast, 7, longest_wait}, listed.data()));

  std::vector<int32_t> exact;
  for (int token = 0; token < kTokens; ++token) {
    const double wait = static_cast<double>(kernels::hash(7, token)) * 0x1p-64 / weights[token];
    if (weights[token] >= kLeast && wait < longest_wait) exact.push_back(token);
  }
  check(!exact.empty() && listed.size() <= exact.size() + 2 &&
            std::includes(listed.begin(), listed.end(), exact.begin(), exact.end()),
        std::string("the contenders of a draw on ") + table.isa);
}

// E4M3 by its definition, subnormals included. The two NaNs are left out.
void test_every_fp8_value(const Kernels& table) {
  std::vector<uint8_t> codes(256);
  std::iota(codes.begin(), codes.end(), 0);
  codes[0x7F] = codes[0xFF] = 0;
  Matrix matrix{find_format(table, "FP8", true), 1, 256};
  const platform::Memory memory(matrix.bytes());
  interleave(matrix, codes, {1, 1}, memory.data());
  Floats actual(256);
  matrix.read_row(0, actual.data());
  Floats expected;
  for (const int code : codes) {
    const int exponent = code >> 3 & 15;
    const auto size = static_cast<float>(
        std::ldexp(code % 8 + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10));
    expected.push_back(code < 0x80 ? size : -size);
  }
  check(actual == expected, std::string("every FP8 value on ") + table.isa);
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
  for (const char* dtype : {"f16", "bf16", "f32", "q8"}) {
    for (const int head_size : {dtype == std::string("q8") ? 4 : 6, 64, 80}) {
      compare(std::string("attention in ") + dtype, [&](const Kernels& table, Random random) {
        return attention(table, dtype, head_size, random);
      });
    }
    compare(std::string("listed attention in ") + dtype, [&](const Kernels& table, Random random) {
      return listed_attention(table, dtype, random);
    });
  }
  compare("the recurrences",
          [](const Kernels& table, Random random) { return recurrences(table, random); });
  for (const Kernels* table : kernels::available()) {
    for (const char* name : {"F32", "F16", "BF16"}) test_columns(*find_format(*table, name));
    for (const float longest_wait : {37.0F, INFINITY}) test_contenders(*table, longest_wait);
    test_every_fp8_value(*table);
  }
  test_exp_against_the_c_library();
}

}  // namespace moe::tests

#include "vulkan/weights.h"

#include <string_view>

#include "kernels/formats/codebooks.h"

namespace moe::vulkan {
namespace {

Word number_of_format(std::string_view name) {
#define MOE_MATCH(format, number) \
  if (name == #format) return number;
  MOE_DEVICE_FORMATS(MOE_MATCH)
#undef MOE_MATCH
  throw DeviceError("no shader reads " + std::string(name));
}

std::span<const uint32_t> codebook_of(std::string_view name) {
  if (name == "IQ1_S" || name == "IQ1_M") return kernels::codebooks::kIQ1_S;
  if (name == "IQ2_XXS") return kernels::codebooks::kIQ2_XXS;
  if (name == "IQ2_XS") return kernels::codebooks::kIQ2_XS;
  if (name == "IQ2_S") return kernels::codebooks::kIQ2_S;
  if (name == "IQ3_XXS") return kernels::codebooks::kIQ3_XXS;
  if (name == "IQ3_S") return kernels::codebooks::kIQ3_S;
  return {};
}

void cut(Stack& stack, size_t most_bytes) {
  constexpr size_t kMostGroups = 1 << 15;  // well within any device's grid
  const Encoding& encoding = stack.encoding;
  const auto fitting =
      static_cast<int>(std::clamp<size_t>(most_bytes / encoding.group_bytes, 1, kMostGroups));
  const int count = static_cast<int>(stack.matrices.size());
  const int together = std::max(1, fitting / encoding.groups);
  for (int matrix = 0; matrix < count; matrix += together) {
    for (int group = 0; group < encoding.groups; group += fitting) {
      stack.pieces.push_back({matrix, std::min(together, count - matrix), group,
                              std::min(fitting, encoding.groups - group)});
    }
  }
}

}  // namespace

const Blob* Weights::add_blob(const void* key, const Blob& blob) {
  const Blob*& known = known_blobs_[key];
  if (known == nullptr) {
    known = &blobs_.emplace_back(blob);
    bytes_ += aligned(blob.bytes);
  }
  return known;
}

const Blob* Weights::add(const Vector* vector, int length) {
  if (vector == nullptr) return nullptr;
  return add_blob(vector, {vector, nullptr, kernels::padded(length) * sizeof(float)});
}

Encoding Weights::encoding_of(const Matrix& matrix) {
  const std::span<const uint32_t> entries = codebook_of(matrix.format->name);
  const Blob* codebook =
      entries.empty() ? nullptr
                      : add_blob(entries.data(), {nullptr, entries.data(), entries.size_bytes()});
  return encodings_.emplace_back(Encoding{
      number_of_format(matrix.format->name), matrix.format->quantized_input, codebook,
      kernels::padded(matrix.rows) / kernels::kRowGroup, matrix.group_bytes, matrix.columns});
}

const Stack* Weights::add(std::span<const Linear> alike) {
  std::vector<const Matrix*> matrices;
  for (const Linear& linear : alike) matrices.push_back(linear.weight);
  const Stack*& known = known_stacks_[matrices];
  if (known == nullptr) {
    known = &stacks_.emplace_back(Stack{encoding_of(*matrices[0]), matrices});
    bytes_ += aligned(matrices.size() * matrices[0]->bytes());
  }
  return known;
}

DeviceLinear Weights::add(const Linear& linear) {
  if (linear.weight == nullptr) return {};
  return {add(std::span(&linear, 1)), add(linear.bias, linear.weight->rows)};
}

// Fills one buffer after another, and makes each only as large as what it got.
void Weights::allocate(Device& device) {
  const size_t most_bytes = device.largest_buffer_bytes();
  std::vector<DevicePointer*> waiting;
  size_t used_bytes = 0;
  const auto close = [&] {
    if (waiting.empty()) return;
    const Buffer& buffer = buffers_.emplace_back(device, used_bytes, Buffer::Side::kDevice);
    for (DevicePointer* location : waiting) location->buffer = &buffer;
    waiting.clear();
    used_bytes = 0;
  };
  const auto place = [&](DevicePointer& location, size_t bytes) {
    if (used_bytes + aligned(bytes) > most_bytes) close();
    location.offset = std::exchange(used_bytes, used_bytes + aligned(bytes));
    waiting.push_back(&location);
  };
  for (Blob& blob : blobs_) place(blob.location, blob.bytes);
  for (Stack& stack : stacks_) {
    cut(stack, most_bytes);
    for (Stack::Piece& piece : stack.pieces) {
      place(piece.location, stack.encoding.group_bytes * piece.groups * piece.matrices);
    }
  }
  close();
}

void Weights::upload(Device& device, Uploader& uploader, FunctionRef<void()> on_piece) {
  allocate(device);
  for (const Blob& blob : blobs_) {
    uploader.write(blob.location, blob.vector != nullptr ? blob.vector->values : blob.constant,
                   blob.bytes);
  }
  for (const Stack& stack : stacks_) {
    for (const Stack::Piece& piece : stack.pieces) {
      on_piece();
      for (int index = 0; index < piece.matrices; ++index) {
        uploader.write(piece.location + stack.encoding.group_bytes * piece.groups * index,
                       *stack.matrices[piece.first_matrix + index], piece.first_group,
                       piece.groups);
      }
    }
  }
  uploader.flush();
}

}  // namespace moe::vulkan

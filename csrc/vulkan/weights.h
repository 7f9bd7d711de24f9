// The dense weights that a device keeps. They are first only listed, with no device at hand, so
// that a plan and a load count the same bytes.
#pragma once

#include <deque>
#include <map>
#include <span>

#include "vulkan/uploader.h"

namespace moe::vulkan {

// Bytes that go to the device as they are.
struct Blob {
  const Vector* vector;  // if null, the bytes are at `constant`
  const void* constant;
  size_t bytes;
  DevicePointer location{};
};

inline Address address_of(const Blob* blob) {
  return blob != nullptr ? blob->location.address() : 0;
}

// What a product kernel must know of a matrix.
struct Encoding {
  Word format = 0;
  bool is_integer = false;
  const Blob* codebook = nullptr;
  int groups = 0;
  size_t group_bytes = 0;
  int columns = 0;
};

// Matrices of one shape and format. They are cut into pieces that each fit a buffer and a dispatch.
struct Stack {
  struct Piece {
    int first_matrix;
    int matrices;
    int first_group;
    int groups;
    DevicePointer location{};
  };

  Encoding encoding;
  std::vector<const Matrix*> matrices;
  std::vector<Piece> pieces{};
};

struct DeviceLinear {
  const Stack* weight = nullptr;
  const Blob* bias = nullptr;
};

struct DeviceNorm {
  const Blob* weight = nullptr;
  float epsilon = 0;
};

class Weights {
 public:
  // Each `add` returns null for an absent weight, and lists a weight that is added twice only once.
  DeviceLinear add(const Linear& linear);
  const Stack* add(std::span<const Linear> alike);
  const Blob* add(const Vector* vector, int length);
  DeviceNorm add(const Norm& norm, int width) { return {add(norm.weight, width), norm.epsilon}; }
  // Describes a matrix that is not uploaded here, such as an Expert's.
  Encoding encoding_of(const Matrix& matrix);

  size_t bytes() const { return bytes_; }
  std::span<const Encoding> encodings() const { return encodings_; }

  // Calls `on_piece` now and then, which may throw to give up.
  void upload(Device& device, Uploader& uploader, FunctionRef<void()> on_piece);

 private:
  const Blob* add_blob(const void* key, const Blob& blob);
  void allocate(Device& device);

  std::deque<Blob> blobs_;
  std::deque<Stack> stacks_;
  std::map<const void*, const Blob*> known_blobs_;
  std::map<std::vector<const Matrix*>, const Stack*> known_stacks_;
  size_t bytes_ = 0;
  std::vector<Encoding> encodings_;
  std::deque<Buffer> buffers_;
};

}  // namespace moe::vulkan

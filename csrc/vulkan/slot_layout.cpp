#include "vulkan/slot_layout.h"

namespace moe::vulkan {
namespace {

SlotLayout lay_out(std::span<const ExpertPart> parts) {
  SlotLayout layout;
  for (const ExpertPart& source : parts) {
    SlotLayout::Part& part = source.linear == &FeedForward::gate ? layout.gate
                             : source.linear == &FeedForward::up ? layout.up
                                                                 : layout.down;
    if (source.source.is_vector()) {
      part.bias_offset = layout.bytes;
      layout.bytes += aligned(kernels::padded(part.shape.rows) * sizeof(float));
    } else {
      part = {source.source.shape(), layout.bytes};
      layout.bytes += aligned(part.shape.bytes());
    }
  }
  return layout;
}

}  // namespace

bool SlotLayout::Part::operator==(const Part& other) const {
  return shape.format == other.shape.format && shape.rows == other.shape.rows &&
         shape.columns == other.shape.columns && bias_offset == other.bias_offset;
}

std::optional<SlotLayout> SlotLayout::of(const ExpertCatalog& catalog, const ExpertLayer& layer) {
  const SlotLayout first = lay_out(catalog.parts(layer.first_key));
  for (int expert = 1; expert < layer.count; ++expert) {
    if (lay_out(catalog.parts(layer.first_key + expert)) != first) return std::nullopt;
  }
  return first;
}

FeedForward SlotLayout::shapes() const {
  const auto linear = [](const Part& part) {
    return Linear{part.shape.format != nullptr ? &part.shape : nullptr};
  };
  return {linear(gate), linear(up), linear(down)};
}

void SlotLayout::upload(const FeedForward& weights, Uploader& uploader, DevicePointer slot,
                        ThreadPool* pool) const {
  const auto write = [&](const Linear& linear, const Part& part) {
    if (linear.weight == nullptr) return;
    const int rows = kernels::padded(linear.weight->rows);
    uploader.write(slot + part.offset, *linear.weight, 0, rows / kernels::kRowGroup, pool);
    if (linear.bias == nullptr) return;
    uploader.write(slot + part.bias_offset, linear.bias->values, rows * sizeof(float));
  };
  write(weights.gate, gate);
  write(weights.up, up);
  write(weights.down, down);
}

}  // namespace moe::vulkan

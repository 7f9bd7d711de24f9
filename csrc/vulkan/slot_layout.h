// Where the tensors of one layer's Experts lie in a slot of a device's memory.
#pragma once

#include "experts/expert_store.h"
#include "vulkan/uploader.h"

namespace moe::vulkan {

struct SlotLayout {
  struct Part {
    Matrix shape{};  // without a format if there is no such part
    size_t offset = 0;
    size_t bias_offset = 0;  // 0 for none

    bool operator==(const Part& other) const;
  };

  // Returns nothing if the layer's Experts differ in layout, since one dispatch runs them all.
  static std::optional<SlotLayout> of(const ExpertCatalog& catalog, const ExpertLayer& layer);
  FeedForward shapes() const;
  void upload(const FeedForward& weights, Uploader& uploader, DevicePointer slot,
              ThreadPool* pool = nullptr) const;
  bool operator==(const SlotLayout&) const = default;

  Part gate, up, down;
  size_t bytes = 0;
};

}  // namespace moe::vulkan

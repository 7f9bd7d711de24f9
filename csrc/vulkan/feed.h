// Carries what a device does not keep, such as a prompt's Experts, through the two rows of an area.
// One load is uploaded while the shaders read the one before.
#pragma once

#include "vulkan/recorder.h"

namespace moe::vulkan {

class Feed {
 public:
  // Nothing that has been recorded may still use the area, since uploads do not wait their turn.
  Feed(Recorder& recorder, Uploader& uploader, const Area& loads)
      : recorder_(recorder), uploader_(uploader), loads_(loads) {}

  // Where the next load goes. This waits until the place is free.
  DevicePointer place() {
    recorder_.wait(readers_[side_]);
    return recorder_.pointer(loads_.from_row(side_));
  }

  // Submits the commands that `read` records, to run once the load has arrived.
  void deliver(FunctionRef<void()> read) {
    recorder_.resume_after(uploader_.send());
    read();
    readers_[side_] = recorder_.submit();
    side_ = 1 - side_;
  }

 private:
  Recorder& recorder_;
  Uploader& uploader_;
  Area loads_;
  int side_ = 0;
  uint64_t readers_[2] = {};
};

}  // namespace moe::vulkan

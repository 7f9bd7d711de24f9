#include "weights/integers.h"

#include <cstring>

namespace moe {

Integers::Integers(const moe_integers& description, const ModelFiles& files, size_t count,
                   Check check, std::string rule)
    : tensor_(description.tensor), count_(count), check_(std::move(check)), rule_(std::move(rule)) {
  if (!is_present(tensor_)) {
    require(description.values != nullptr && static_cast<size_t>(description.values_count) == count,
            "a list of integers has the wrong length");
    values_.assign(description.values, description.values + count);
    tensor_ = {};
    return;
  }
  require(static_cast<size_t>(tensor_.file) < files.size() && tensor_.offset <= INT64_MAX / 2,
          "a tensor lies outside the model's files");
  const std::string format = text_of(tensor_.format);
  if ((format != "I32" && format != "I64") || tensor_.bytes != count * (format == "I32" ? 4 : 8)) {
    throw tensor_fault(files, tensor_, MOE_BAD_FILE,
                       "must hold " + std::to_string(count) + " integers, as I32 or I64");
  }
}

void Integers::read(ModelFile& file) {
  const size_t width = tensor_.bytes / count_;
  StagingSet staging(1, {.piece_bytes = kPieceBytes});
  values_.reserve(count_);
  for (uint64_t done = 0; done < tensor_.bytes; done += kPieceBytes) {
    const ByteRange range{tensor_.offset + done,
                          std::min<size_t>(kPieceBytes, tensor_.bytes - done)};
    const uint8_t* stored = file.fetch(range, staging[0].piece);
    for (size_t at = 0; at < range.bytes; at += width) {
      int64_t value = 0;
      std::memcpy(&value, stored + at, width);
      values_.push_back(width == sizeof(int32_t) ? static_cast<int32_t>(value) : value);
    }
  }
}

void Integers::load(ModelFiles& files) {
  if (is_present(tensor_)) read(files[tensor_.file]);
  if (check_(values_)) return;
  if (is_present(tensor_)) throw tensor_fault(files, tensor_, MOE_BAD_FILE, "must " + rule_);
  throw Error(MOE_BAD_FILE, files.front().path() + ": a list in its settings must " + rule_);
}

}  // namespace moe

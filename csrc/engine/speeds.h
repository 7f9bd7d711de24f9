// Times this machine's memory and disk as decoding uses them, for a forecast of its speed.
#pragma once

#include <span>

#include "layers/operations/block.h"

namespace moe {

// For each format, the seconds that one token takes for a byte of weights. They are read from
// `bytes` of memory, which should be more than any cache holds.
void time_formats(const Compute& compute, size_t bytes, std::span<moe_format_time> formats);

// The seconds for each byte of scattered reads, as many at once as the cache of Experts makes.
// Unless they are `direct`, the page cache has them.
double time_reads(const std::string& path, bool direct);

}  // namespace moe

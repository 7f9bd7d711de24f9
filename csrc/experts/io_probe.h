// Chooses between direct and buffered reads by timing both on the model's own Experts.
#pragma once

#include "experts/catalog.h"

namespace moe {

// `page_cache_has_room` says whether the system could keep what the Expert cache cannot. If so,
// buffered reads are timed from the page cache, and otherwise from the disk.
moe_io probe_io(const ExpertCatalog& catalog, const ModelFiles& files, bool page_cache_has_room);

}  // namespace moe

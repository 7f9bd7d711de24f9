#version 460
// A counting sort of the pairs whose Experts have an address, in one workgroup. It cuts each
// Expert's pairs into tiles. Their order may vary, and no result depends on it.
#include "common.glsl"

layout(local_size_x = kWideGroup) in;
layout(push_constant) uniform Arguments { SortArguments sort; };
layout(constant_id = 0) const uint EXPERTS = 1;
layout(buffer_reference, buffer_reference_align = 8) buffer Addresses { Address at[]; };

shared uint places[EXPERTS];  // first each Expert's count, and then its next place
shared uint pair_count;
shared uint tile_count;

void main() {
  Addresses experts = Addresses(sort.experts);
  Pairs pairs = Pairs(sort.pairs);
  EACH(expert, EXPERTS) places[expert] = 0;
  if (THREAD == 0) pair_count = tile_count = 0;
  barrier();
  EACH(pair, sort.pair_count) atomicAdd(places[pairs.at[pair].expert], 1);
  barrier();
  EACH(expert, EXPERTS) {
    const uint count = places[expert];
    if (count == 0 || !is_given(experts.at[expert])) continue;
    const uint first = atomicAdd(pair_count, count);
    uint tile = atomicAdd(tile_count, (count + sort.tile_tokens - 1) / sort.tile_tokens);
    for (uint done = 0; done < count; done += sort.tile_tokens) {
      Tiles(sort.tiles).at[tile++] =
          Tile(experts.at[expert], first + done, min(sort.tile_tokens, count - done));
    }
    places[expert] = first;
  }
  barrier();
  EACH(pair, sort.pair_count) {
    const uint expert = pairs.at[pair].expert;
    if (!is_given(experts.at[expert])) continue;
    Words(sort.order).at[atomicAdd(places[expert], 1)] = pair;
    pairs.at[pair].is_on_device = 1;
  }
  if (THREAD == 0) CountsAt(sort.counts).are = Counts(pair_count, tile_count);
}

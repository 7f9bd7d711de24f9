#version 460
// Chooses one token's Experts, and their weights. Each Expert counts those that are ahead of it,
// which gives its rank without a sort. Ties go to the lower id.
#include "common.glsl"

layout(local_size_x = kWideGroup) in;
layout(push_constant) uniform Arguments { RouteArguments router; };
layout(constant_id = 0) const uint EXPERTS = 1;
layout(constant_id = 1) const uint SCORING = 0;  // a Router::Scoring

#include "sum.glsl"

const float kLowest = -3e38;

shared float scores[EXPERTS];
shared float merits[EXPERTS];
shared uint by_rank[EXPERTS];
shared float group_merits[64];

// Returns whether all logits are finite.
bool score(uint row) {
  float largest = kLowest;
  float spoiled = 0;
  EACH(i, EXPERTS) {
    const float logit = Floats(router.logits).at[row * router.stride + i];
    scores[i] = is_finite(logit) ? logit : 0;
    largest = max(largest, scores[i]);
    spoiled += is_finite(logit) ? 0 : 1;
  }
  if (SCORING == 0) {
    largest = workgroup_fold(largest, true);
    float sum = 0;
    EACH(i, EXPERTS) sum += scores[i] = exp(scores[i] - largest);
    sum = workgroup_sum(sum);
    EACH(i, EXPERTS) scores[i] /= sum;
  }
  EACH(i, EXPERTS) {
    if (SCORING == 1) scores[i] = sigmoid(scores[i]);
    if (SCORING == 2) scores[i] = sqrt(softplus(scores[i]));
    merits[i] = scores[i] + (is_given(router.choice_bias) ? Floats(router.choice_bias).at[i] : 0);
  }
  return workgroup_sum(spoiled) == 0;
}

bool is_ahead(float merit, uint id, float own_merit, uint own_id) {
  return merit > own_merit || (merit == own_merit && id < own_id);
}

// Lists each run of `size` Experts by falling merit.
void rank(uint size) {
  EACH(i, EXPERTS) {
    const uint first = i / size * size;
    uint place = first;
    for (uint other = first; other < first + size; ++other) {
      place += is_ahead(merits[other], other, merits[i], i) ? 1 : 0;
    }
    by_rank[place] = i;
  }
  barrier();
}

void rule_out_groups() {
  const uint size = EXPERTS / router.groups;
  rank(size);
  EACH(group, router.groups) {
    float sum = 0;
    for (uint i = 0; i < router.scored_by; ++i) sum += merits[by_rank[group * size + i]];
    group_merits[group] = sum;
  }
  barrier();
  EACH(i, EXPERTS) {
    uint ahead = 0;
    for (uint other = 0; other < router.groups; ++other) {
      ahead += is_ahead(group_merits[other], other, group_merits[i / size], i / size) ? 1 : 0;
    }
    if (ahead >= router.top_groups) merits[i] = kLowest;
  }
  barrier();
}

void main() {
  const uint first_pair = gl_WorkGroupID.y * router.top_k;
  const bool is_sound = score(gl_WorkGroupID.y);
  if (is_given(router.given)) {
    EACH(k, router.top_k) by_rank[k] = Words(router.given).at[first_pair + k];
    barrier();
  } else {
    if (router.top_groups < router.groups) rule_out_groups();
    rank(EXPERTS);
  }
  EACH(k, router.top_k) {
    float total = 1e-20;
    for (uint other = 0; other < router.top_k; ++other) total += scores[by_rank[other]];
    const uint expert = by_rank[k];
    float weight = scores[expert] / (router.renormalise != 0 ? total : 1) * router.scale;
    if (is_given(router.expert_scales)) weight *= Floats(router.expert_scales).at[expert];
    // A broken router must spoil the output, where it is reported, and not merely lose a vote.
    const uint bits = is_sound ? floatBitsToUint(weight) : 0x7FC00000;
    Pairs(router.pairs).at[first_pair + k] = Pair(expert, uintBitsToFloat(bits), 0);
  }
}

// Choosing experts and tokens from float32 logits, a thread block to a row.

typedef unsigned long long Rank;
constexpr int SCANNERS = 1024;

// Shows `see` each value and its index. Loads go in eights, or each would wait for the one before.
template <class See> INLINE void scan(const float* row, int width, See see) {
  int i = threadIdx.x;
  ROLLED for (; i + 7 * (int)blockDim.x < width; i += 8 * blockDim.x) {
    float values[8];
    UNROLL for (int j = 0; j < 8; j++) values[j] = row[i + j * blockDim.x];
    UNROLL for (int j = 0; j < 8; j++) see(values[j], i + j * blockDim.x);
  }
  ROLLED for (; i < width; i += blockDim.x) see(row[i], i);
}

// Orders by value, then the lower index first. NaN is below everything.
INLINE Rank rank_of(float value, int index) {
  unsigned bits = value == 0 ? 0 : __float_as_uint(value);
  bits = value != value ? 0 : bits >> 31 ? ~bits : bits | 1u << 31;
  return (Rank)bits << 32 | ~(unsigned)index;
}

INLINE int index_of(Rank rank) { return ~(unsigned)rank; }

INLINE Rank best_below(Rank limit, const float* row, int width) {
  Rank best = 0;
  scan(row, width, [&](float value, int i) {
    Rank rank = rank_of(value, i);
    if (rank < limit && rank > best) best = rank;
  });
  return across_block<Max>(best);
}

KERNEL route(const float* logits, int experts, int* chosen, float* weights, int k) {
  logits += (Offset)blockIdx.x * experts;
  chosen += (Offset)blockIdx.x * k, weights += (Offset)blockIdx.x * k;
  Rank rank = ~0ull;
  float peak = 0, total = 0;
  for (int j = 0; j < k; j++) {
    rank = best_below(rank, logits, experts);
    if (!j) peak = logits[index_of(rank)];
    total += expf(logits[index_of(rank)] - peak);
    if (j % blockDim.x == threadIdx.x) chosen[j] = index_of(rank);
  }
  EACH(j, k) weights[j] = expf(logits[chosen[j]] - peak) / total;
}

// A thread block for each expert lists the pairs that chose it. Their order changes no result.
KERNEL sort_by_expert(const int* chosen, int pairs, int* order, int* bounds) {
  __shared__ int next;
  int expert = blockIdx.x, earlier = 0;
  EACH(i, pairs) earlier += chosen[i] < expert;
  earlier = across_block<Sum>(earlier);
  if (!threadIdx.x) next = bounds[expert] = earlier, bounds[gridDim.x] = pairs;
  __syncthreads();
  EACH(i, pairs) if (chosen[i] == expert) order[atomicAdd(&next, 1)] = i;
}

// The index whose mass is the first that `left` cannot pay for.
template <class Mass> INLINE int spend(double& left, int begin, int end, Mass mass_of) {
  int found = begin;
  for (int i = begin; i < end; i++) {
    float own = mass_of(i);
    if (own > left) return i;
    if (own > 0) found = i, left -= own;
  }
  left = INF;  // Rounding left none, so the last is taken, here and within it.
  return found;
}

// No sum depends on timing, so a seed gives the same token every time.
INLINE void draw(const float* logits, int width, float peak, float temperature, float top_p,
                 float uniform, float min_p, int* out) {
  __shared__ float masses[SCANNERS];
  float coldness = fminf(1 / temperature, -LOWEST);
  auto weight = [&](float logit) { return __expf((logit - peak) * coldness); };

  // Weights are ordered as their 30 bits are, so the least one kept is found three bits a pass.
  unsigned least = 0;
  float needed = 0;
  for (int shift = 27; top_p < 1 && shift >= 0; shift -= 3) {
    float above[8] = {};
    scan(logits, width, [&](float logit, int) {
      float w = weight(logit);
      UNROLL for (int j = 0; j < 8; j++)
        if (__float_as_uint(w) >= least + (j << shift)) above[j] += w;
    });
    if (shift == 27) needed = top_p * across_block<Sum>(above[0]);
    int digit = 0;
    UNROLL for (int j = 1; j < 8; j++) {
      float mass = across_block<Sum>(above[j]);
      if (mass >= needed && mass > 0) digit = j;
    }
    least += digit << shift;
  }
  least = max(least, __float_as_uint(min_p));
  auto kept = [&](int i) {
    float w = weight(logits[i]);
    return __float_as_uint(w) >= least ? w : 0;
  };

  int run = (width + SCANNERS - 1) / SCANNERS;
  float mass = 0;
  for (int i = threadIdx.x * run; i < min((int)(threadIdx.x + 1) * run, width); i++)
    mass += kept(i);
  masses[threadIdx.x] = mass;
  double left = across_block<Sum>((double)mass) * uniform;
  if (threadIdx.x) return;
  int owner = spend(left, 0, SCANNERS, [&](int i) { return masses[i]; });
  *out = spend(left, owner * run, min((owner + 1) * run, width), kept);
}

KERNEL __launch_bounds__(SCANNERS) sample(
    const float* logits, int width, const float* settings, const int* forced, int* out) {
  logits += (Offset)blockIdx.x * width, settings += 3 * blockIdx.x, out += blockIdx.x;
  Rank best = 0;
  scan(logits, width, [&](float value, int i) {
    best = Max()(best, fabsf(value) < INF ? rank_of(value, i) : ~0ull);
  });
  best = across_block<Max>(best);
  int given = forced[blockIdx.x];
  if (best == ~0ull || given >= 0 || settings[0] == 0) {
    if (!threadIdx.x) *out = best == ~0ull ? -1 : given >= 0 ? given : index_of(best);
    return;
  }
  draw(logits, width, logits[index_of(best)], settings[0], settings[1], settings[2], 0, out);
}

// The last four are where each part begins, in words from the first header, or 0 without one.
struct Adjusted {
  int row, top_k, bias_count, penalty_count;
  float temperature, top_p, uniform, min_p, repetition_penalty;
  int biases, seen, penalties, allowed;
};

INLINE bool has(const int* set, int token) { return set[token / 32] >> token % 32 & 1; }

INLINE void add(float* row, const int* tokens, int count) {
  __syncthreads();
  EACH(i, count) if (row[tokens[i]] > -INF) row[tokens[i]] += __int_as_float(tokens[count + i]);
  __syncthreads();
}

// Drops all below the k-th best, whose bits are found two a pass.
INLINE void keep_best(float* row, int width, int k) {
  unsigned least = 0;
  for (int shift = 30; shift >= 0; shift -= 2) {
    int above[4] = {};
    scan(row, width, [&](float value, int) {
      unsigned bits = rank_of(value, 0) >> 32;
      UNROLL for (unsigned j = 1; j < 4; j++) above[j] += bits >= least + (j << shift);
    });
    unsigned digit = 0;
    UNROLL for (int j = 1; j < 4; j++) if (across_block<Sum>(above[j]) >= k) digit = j;
    least += digit << shift;
  }
  EACH(i, width) if (rank_of(row[i], 0) >> 32 < least) row[i] = -INF;
  __syncthreads();
}

KERNEL __launch_bounds__(SCANNERS) sample_adjusted(
    const float* logits, int width, const int* words, float* copies, int* out) {
  const Adjusted how = ((const Adjusted*)words)[blockIdx.x];
  logits += (Offset)how.row * width, out += how.row;
  if (*out < 0) return;
  float* row = copies + (Offset)blockIdx.x * width;
  auto is_allowed = [&](int i) { return !how.allowed || has(words + how.allowed, i); };
  auto copy = [&] {
    scan(logits, width, [&](float value, int i) { row[i] = is_allowed(i) ? value : -INF; });
  };
  copy();
  add(row, words + how.biases, how.bias_count);
  if (how.seen)
    EACH(i, width) if (has(words + how.seen, i))
      row[i] = row[i] < 0 ? row[i] * how.repetition_penalty : row[i] / how.repetition_penalty;
  add(row, words + how.penalties, how.penalty_count);
  int best = index_of(best_below(~0ull, row, width));
  float peak = row[best];
  __syncthreads();
  if (how.allowed && !(peak > -INF)) {
    copy();
    peak = row[best = index_of(best_below(~0ull, row, width))];
  }
  if (how.temperature == 0 || !(fabsf(peak) < INF)) {
    if (!threadIdx.x) *out = best;
    return;
  }
  if (how.top_k > 0 && how.top_k < width) keep_best(row, width, how.top_k);
  draw(row, width, peak, how.temperature, how.top_p, how.uniform, how.min_p, out);
}

KERNEL __launch_bounds__(SCANNERS) logprobs(
    const float* logits, int width, const int* tokens, int* ids, float* values, int count) {
  logits += (Offset)blockIdx.x * width, ids += blockIdx.x * count, values += blockIdx.x * count;
  Rank rank = best_below(~0ull, logits, width);
  float peak = logits[index_of(rank)], total = 0;
  scan(logits, width, [&](float logit, int) { total += expf(logit - peak); });
  total = logf(across_block<Sum>(total));
  for (int j = 0; j < count; j++) {
    if (j > 1) rank = best_below(rank, logits, width);
    int id = j ? index_of(rank) : max(tokens[blockIdx.x], 0);
    if (!threadIdx.x) ids[j] = id, values[j] = logits[id] - peak - total;
  }
}

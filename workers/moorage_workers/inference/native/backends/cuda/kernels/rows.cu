// Operations on one row of activations at a time, which is blockIdx.x.

#define ROW ((Offset)blockIdx.x)
// A thread takes runs of eight elements where they divide a row, which then starts on 16 bytes.
#define IN_RUNS(width, operation, ...) \
  ((width) % 8 ? operation<1>(__VA_ARGS__) : operation<8>(__VA_ARGS__))

template <int N> INLINE void read(float (&run)[N], const T* from) {
  if constexpr (N == 1) run[0] = widen(*from);
  else {
    Octet octet = *(const Octet*)from;
    UNROLL for (int i = 0; i < 4; i++) {
      float2 two = widen_pair(octet.pairs[i]);
      run[2 * i] = two.x, run[2 * i + 1] = two.y;
    }
  }
}

template <int N> INLINE void write(T* to, const float (&run)[N]) {
  if constexpr (N == 1) *to = narrow(run[0]);
  else {
    Octet octet;
    UNROLL for (int i = 0; i < 4; i++) octet.pairs[i] = narrow_pair(run[2 * i], run[2 * i + 1]);
    *(Octet*)to = octet;
  }
}

template <int N> INLINE void scale_row(const T* row, float scale, T* out, int width) {
  EACH(i, width / N) {
    float run[N];
    read(run, row + i * N);
    UNROLL for (int j = 0; j < N; j++) run[j] *= scale;
    write(out + i * N, run);
  }
}

KERNEL embed(const T* table, const int* indices, float scale, T* __restrict__ out, int width) {
  IN_RUNS(width, scale_row, table + (Offset)indices[ROW] * width, scale, out + ROW * width, width);
}

KERNEL spread_bias(const T* bias, void* out, int wide, int width) {
  EACH(i, width) {
    if (wide) ((float*)out)[ROW * width + i] = widen(bias[i]);
    else ((T*)out)[ROW * width + i] = bias[i];
  }
}

// A thread's first run stays in its registers, and for most models it has no other.
template <int N> INLINE void norm_row(
    T* x, const T* delta, float scale, const T* weight, float eps, T* out, int width) {
  int own = threadIdx.x * N, stride = blockDim.x * N;
  float run[N], weights[N], added[N], squares = 0;
  if (own < width) read(weights, weight + own);
  ROLLED for (int i = own + (width - 1) / stride * stride; i >= 0; i -= stride) {
    if (i >= width) continue;
    read(run, x + i);
    if (delta) {
      read(added, delta + i);
      UNROLL for (int j = 0; j < N; j++) run[j] = widen(narrow(run[j] + added[j] * scale));
      write(x + i, run);
    }
    UNROLL for (int j = 0; j < N; j++) squares += run[j] * run[j];
  }
  float factor = rsqrtf(across_block<Sum>(squares) / width + eps);
  ROLLED for (int i = own; i < width; i += stride) {
    if (i != own) read(run, x + i), read(weights, weight + i);
    UNROLL for (int j = 0; j < N; j++) run[j] = run[j] * factor * weights[j];
    write(out + i, run);
  }
}

KERNEL __launch_bounds__(1024) norm_rows(
    T* x, const T* delta, float scale, const T* weight, float eps, T* out, int width) {
  if (delta) delta += ROW * width;
  IN_RUNS(width, norm_row, x + ROW * width, delta, scale, weight, eps, out + ROW * width, width);
}

// A thread takes a run from each half of a head. `kv` is where the row's first key head goes.
template <int N> INLINE void rotate_row(
    const T* qkv, const T* q_norm, const T* k_norm, float eps, const float2* turns, T* kv, T* q,
    int heads, int kv_heads, int head_dim) {
  int half = head_dim / 2, runs = half / N;
  ROLLED EACH(item, (heads + 2 * kv_heads) * runs) {
    int head = item / runs, i = item % runs * N;
    const T *in = qkv + head * head_dim, *weight = head < heads ? q_norm : k_norm;
    float a[N], b[N], run[N];
    read(a, in + i), read(b, in + half + i);
    if (head < heads + kv_heads) {
      if (weight) {
        float squares = 0;
        for (int first = 0; first < head_dim; first += N) {
          read(run, in + first);
          UNROLL for (int j = 0; j < N; j++) squares += run[j] * run[j];
        }
        float factor = rsqrtf(squares / head_dim + eps);
        read(run, weight + i);
        UNROLL for (int j = 0; j < N; j++) a[j] *= factor * run[j];
        read(run, weight + half + i);
        UNROLL for (int j = 0; j < N; j++) b[j] *= factor * run[j];
      }
      UNROLL for (int j = 0; j < N; j++) {
        float2 turn = turns[j * runs + i / N];
        float rotated = a[j] * turn.x - b[j] * turn.y;
        b[j] = b[j] * turn.x + a[j] * turn.y, a[j] = rotated;
      }
    }
    T* out = head < heads ? q + head * head_dim : kv + (head - heads) * BLOCK * head_dim;
    write(out + i, a), write(out + half + i, b);
  }
}

KERNEL __launch_bounds__(512) rotate_and_store(
    const T* __restrict__ qkv, const T* q_norm, const T* k_norm, float eps,
    const float* frequencies, const int* positions, const int* slots, T* __restrict__ kv,
    Offset block_stride, T* __restrict__ q, int heads, int kv_heads, int head_dim) {
  __shared__ float2 turns[128];  // Cosine and sine, by place in the run and then by run.
  int half = head_dim / 2, run = half % 8 ? 1 : 8, slot = slots[ROW];
  if (slot < 0) return;
  ROLLED EACH(i, half) {
    float2& turn = turns[i % run * (half / run) + i / run];
    sincosf(positions[ROW] * frequencies[i], &turn.y, &turn.x);
  }
  __syncthreads();
  qkv += ROW * (heads + 2 * kv_heads) * head_dim, q += ROW * heads * head_dim;
  kv += slot / BLOCK * block_stride + slot % BLOCK * head_dim;
  IN_RUNS(half, rotate_row, qkv, q_norm, k_norm, eps, turns, kv, q, heads, kv_heads, head_dim);
}

// The comparisons let NaN through, as fminf and fmaxf would not.
template <int N> INLINE void gate_row(
    const T* in, int gelu, float multiplier, float cap, float clip, float offset, T* out, int width) {
  int stride = gridDim.y * blockDim.x * N;
  ROLLED for (int i = (blockIdx.y * blockDim.x + threadIdx.x) * N; i < width; i += stride) {
    float gates[N], ups[N];
    read(gates, in + i), read(ups, in + width + i);
    UNROLL for (int j = 0; j < N; j++) {
      float g = gates[j] > cap ? cap : gates[j], up = ups[j];
      up = (up > clip ? clip : up < -clip ? -clip : up) + offset;
      // (1 + tanh(z)) / 2 is sigmoid(2 z), and the constant is 2 sqrt(2 / pi).
      float z = gelu ? 1.5957691216f * (g + 0.044715f * g * g * g) : multiplier * g;
      gates[j] = __fdividef(g, 1 + __expf(-z)) * up;
    }
    write(out + i, gates);
  }
}

KERNEL gate(
    const T* __restrict__ gate_up, int gelu, float multiplier, float cap, float clip, float offset,
    T* __restrict__ out, int width) {
  gate_up += ROW * 2 * width, out += ROW * width;
  IN_RUNS(width, gate_row, gate_up, gelu, multiplier, cap, clip, offset, out, width);
}

KERNEL square_positives(const T* up, T* __restrict__ out, int width) {
  EACH(i, width) {
    float x = widen(up[ROW * width + i]);
    out[ROW * width + i] = narrow(x < 0 ? 0 : x * x);
  }
}

KERNEL __launch_bounds__(1024) mix_experts(
    const float* results, const T* bias, const int* chosen, const float* weights, int k,
    T* __restrict__ out, T* __restrict__ apart, int width) {
  EACH(i, width) {
    float sum = 0, biases = 0;
    for (Offset pair = ROW * k; pair < (ROW + 1) * k; pair++) {
      sum += weights[pair] * results[pair * width + i];
      if (bias) biases += weights[pair] * widen(bias[(Offset)chosen[pair] * width + i]);
    }
    out[ROW * width + i] = narrow(apart ? sum : sum + biases);
    if (apart) apart[ROW * width + i] = narrow(biases);
  }
}

// A warp for each group.
KERNEL quantize(
    const T* weight, unsigned char* codes, T* scales, T* biases, int width, int bits, int group) {
  float top = (1 << bits) - 1;
  ROLLED for (int first = WARP * group; first < width; first += blockDim.x / 32 * group) {
    Offset start = ROW * width + first;
    float high = -INF, low = INF;
    bool broken = false;
    ROLLED for (int i = LANE; i < group; i += 32) {
      float own = widen(weight[start + i]);
      high = fmaxf(high, own), low = fminf(low, own), broken |= own != own;
    }
    high = across_lanes<Max>(high), low = -across_lanes<Max>(-low);
    if (__any_sync(~0u, broken)) low = __int_as_float(0x7fc00000);  // fminf has dropped the NaN.
    T scale = narrow((high - low) / top);
    if (!LANE) scales[start / group] = scale, biases[start / group] = narrow(low);
    ROLLED for (int i = LANE; i < group; i += 32) {
      float steps = widen(scale) ? (widen(weight[start + i]) - low) / widen(scale) : 0;
      int code = fminf(rintf(steps), top), next = __shfl_xor_sync(~0u, code, 1);
      if (bits == 8) codes[start + i] = code;
      else if (i % 2 == 0) codes[(start + i) / 2] = code | next << 4;
    }
  }
}

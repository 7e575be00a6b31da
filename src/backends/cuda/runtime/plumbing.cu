#include <algorithm>
#include <cstring>

#include "backends/cuda/runtime/device.cuh"
#include "backends/cuda/runtime/plumbing.h"

namespace longfold::cuda {
namespace {

template <int kPieces>
struct Parcel {
  uint4* target;
  int count;
  uint4 pieces[kPieces];
};

template <int kPieces>
__global__ void unpack(const __grid_constant__ Parcel<kPieces> parcel) {
  let_later_kernels_start();
  wait_for_earlier_kernels();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < parcel.count) parcel.target[index] = parcel.pieces[index];
}

/// Returns the bytes that it took.
template <int kPieces>
std::size_t send_parcel(Call& call, std::span<const std::byte> bytes, std::byte* target) {
  Parcel<kPieces> parcel{reinterpret_cast<uint4*>(target), 0, {}};
  const std::size_t size = std::min(bytes.size(), sizeof parcel.pieces);
  std::memcpy(parcel.pieces, bytes.data(), size);
  parcel.count = static_cast<int>((size + sizeof(uint4) - 1) / sizeof(uint4));
  call.launch(unpack<kPieces>, {.blocks = (parcel.count + 31) / 32, .threads = 32, .starts_early = true}, parcel);
  return size;
}

template <int kPatches>
struct Patches {
  int count;
  uint4* targets[kPatches];
  uint4 pieces[kPatches];
};

/// It lets no kernel start early, and so its stores are in L2 before any does.
template <int kPatches>
__global__ void apply(const __grid_constant__ Patches<kPatches> patches) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < patches.count) *patches.targets[index] = patches.pieces[index];
  __threadfence();
}

/// Returns how many it took.
template <int kPatches>
std::size_t send_some(Call& call, std::span<const core::Patch> patches) {
  Patches<kPatches> some;
  some.count = static_cast<int>(std::min<std::size_t>(patches.size(), kPatches));
  for (int i = 0; i < some.count; ++i) {
    some.targets[i] = reinterpret_cast<uint4*>(patches[i].target);
    std::memcpy(&some.pieces[i], patches[i].bytes.data(), sizeof(uint4));
  }
  call.launch(apply<kPatches>, {.blocks = (some.count + 31) / 32, .threads = 32}, some);
  return some.count;
}

__global__ void hold(const volatile int* word) {
  for (int i = 0; i < 20'000 && *word == 0; ++i) __nanosleep(10'000);
}

constexpr int kSumThreads = 256;
constexpr int kPiecesEach = 16;

struct Sum {
  const uint4* pieces;
  unsigned* total;
};

__global__ void sum_pieces(const Sum sum) {
  const uint4* own = sum.pieces + std::size_t{blockIdx.x} * kSumThreads * kPiecesEach + threadIdx.x;
  unsigned total = 0;
#pragma unroll
  for (int i = 0; i < kPiecesEach; ++i) {
    const uint4 piece = __ldcs(own + i * kSumThreads);
    total += piece.x + piece.y + piece.z + piece.w;
  }
  // One atomic addition for each warp would take longer than an H200 takes to read.
  __shared__ unsigned of_warps[kSumThreads / kWarp];
  total = __reduce_add_sync(kAllLanes, total);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = total;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int i = 1; i < kSumThreads / kWarp; ++i) total += of_warps[i];
  atomicAdd(sum.total, total);
}

}  // namespace

void add_words(Call& call, const std::byte* words, std::size_t bytes, std::byte* sum) {
  call.launch(sum_pieces, {.blocks = dim3(bytes / (kSumThreads * kPiecesEach * sizeof(uint4))), .threads = kSumThreads},
              Sum{reinterpret_cast<const uint4*>(words), reinterpret_cast<unsigned*>(sum)});
}

void send_as_parameters(Call& call, std::span<const std::byte> bytes, std::byte* target) {
  constexpr int kTiny = 16;  // A launch takes longer with larger parameters.
  constexpr int kSmall = 250;
  constexpr int kMedium = 512;
  constexpr int kLarge = 2000;
  for (std::size_t sent = 0; sent < bytes.size();) {
    const std::size_t pieces = (bytes.size() - sent + sizeof(uint4) - 1) / sizeof(uint4);
    const auto send = pieces <= kTiny
                          ? send_parcel<kTiny>
                          : (pieces <= kSmall ? send_parcel<kSmall>
                                              : (pieces <= kMedium ? send_parcel<kMedium> : send_parcel<kLarge>));
    sent += send(call, bytes.subspan(sent), target + sent);
  }
}

void send_patches(Call& call, std::span<const core::Patch> patches) {
  constexpr std::size_t kFew = 32;
  constexpr std::size_t kSome = 160;
  constexpr std::size_t kMany = 1300;
  while (!patches.empty()) {
    const std::size_t count = patches.size();
    const auto send = count <= kFew ? send_some<kFew> : (count <= kSome ? send_some<kSome> : send_some<kMany>);
    patches = patches.subspan(send(call, patches));
  }
}

void hold_stream(Call& call, const volatile int* word) { call.launch(hold, {.blocks = 1, .threads = 1}, word); }

}  // namespace longfold::cuda

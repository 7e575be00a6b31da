// Products of 16 x 16 blocks on tensor cores, and the layouts of shared memory that feed them.
// `T` is `__half` or `__nv_bfloat16`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/runtime/instructions.cuh"

namespace longfold::cuda {

constexpr int kBlock = 16;
constexpr int kPieceBytes = 16;  ///< What a thread copies at once.
constexpr int kPiece = 8;        ///< Its elements.

/// A block of f32, spread over a warp.
struct Sums {
  static constexpr int kSize = 8;

  __device__ static int row(int element) { return lane() / 4 + element / 2 % 2 * 8; }
  __device__ static int column(int element) { return lane() % 4 * 2 + element % 2 + element / 4 * 8; }

  /// `make` gives each element from its number.
  template <typename Make>
  __device__ static Sums from(Make make) {
    Sums sums;
#pragma unroll
    for (int e = 0; e < kSize; ++e) sums.at[e] = make(e);
    return sums;
  }
  /// The same 16 numbers in every row. They are aligned to 8 bytes.
  __device__ static Sums in_each_row(const float* numbers) {
    const float2 left = *reinterpret_cast<const float2*>(numbers + column(0));
    const float2 right = *reinterpret_cast<const float2*>(numbers + column(4));
    return {{left.x, left.y, left.x, left.y, right.x, right.y, right.x, right.y}};
  }
  __device__ static Sums in_each_column(const float* numbers) {
    return from([&](int e) { return numbers[row(e)]; });
  }

  __device__ Sums operator*(float factor) const {
    return from([&](int e) { return at[e] * factor; });
  }
  __device__ Sums operator*(const Sums& other) const {
    return from([&](int e) { return at[e] * other.at[e]; });
  }
  __device__ Sums operator+(const Sums& other) const {
    return from([&](int e) { return at[e] + other.at[e]; });
  }
  __device__ Sums operator-(const Sums& other) const {
    return from([&](int e) { return at[e] - other.at[e]; });
  }

  /// Calls `take(row, element)` for the diagonal, in the lanes that have it.
  template <typename Take>
  __device__ void on_diagonal(Take take) const {
    if (row(0) / 2 != lane() % 4) return;
    take(row(0), row(0) % 2 == 0 ? at[0] : at[1]);
    take(row(6), row(0) % 2 == 0 ? at[6] : at[7]);
  }

  float at[kSize];
};

/// A block of 16 bits, as the left factor of a product. Word w has the places of elements 2w and 2w + 1 of `Sums`.
struct Left {
  unsigned words[4];
};
/// As the right factor.
struct Right {
  unsigned words[4];
};

template <typename T>
__device__ Left rounded(const Sums& sums) {
  Left block;
#pragma unroll
  for (int w = 0; w < 4; ++w) block.words[w] = pack_pair<T>(sums.at[2 * w], sums.at[2 * w + 1]);
  return block;
}

template <typename T, typename Factor>
__device__ Sums widened(const Factor& block) {
  return Sums::from([&](int e) {
    const float2 pair = unpack_pair<T>(block.words[e / 2]);
    return e % 2 == 0 ? pair.x : pair.y;
  });
}

template <typename T>
__device__ void add_product(Sums& sums, const Left& left, const Right& right) {
  multiply_add<T>(sums.at, left.words, right.words[0], right.words[1]);
  multiply_add<T>(sums.at + 4, left.words, right.words[2], right.words[3]);
}

/// A block in shared memory. Each quarter of a warp points at the rows of one 8 x 8 corner: in `down` the second
/// quarter has the lower left one, and in `across` the upper right one.
struct Block {
  std::byte* down;
  std::byte* across;

  __device__ Left left() const { return load<Left, false>(down); }
  __device__ Left left_transposed() const { return load<Left, true>(across); }
  __device__ Right right() const { return load<Right, true>(down); }
  __device__ Right right_transposed() const { return load<Right, false>(across); }

 private:
  template <typename Factor, bool kTransposes>
  __device__ static Factor load(const std::byte* row) {
    Factor block;
    load_corners<kTransposes>(block.words, row);
    return block;
  }
};

/// A block that lies in one piece, corner after corner. A warp writes it in whole lines, wherever it is.
struct PackedBlock {
  __device__ Block block() {
    const int corner_across = lane() / 16 + lane() / 8 % 2 * 2;
    return {reinterpret_cast<std::byte*>(words[0] + 4 * lane()),
            reinterpret_cast<std::byte*>(words[corner_across] + 4 * (lane() % 8))};
  }
  __device__ void store(const Left& block) {
#pragma unroll
    for (int w = 0; w < 4; ++w) words[w][lane()] = block.words[w];
  }

  alignas(kPieceBytes) unsigned words[4][kWarp];
};

/// Rows of 16 bits in global memory.
struct GlobalRows {
  __device__ std::uint16_t* piece(int row, int index) const { return first + row * stride + index * kPiece; }

  std::uint16_t* first;
  std::int64_t stride;
  int count;
  int width;
};

/// `kRows` rows of 16 bits in shared memory. The pieces of each are permuted, so that eight rows cover all banks.
template <int kRows, int kWidth>
struct Tile {
  static constexpr int kRowBytes = 2 * kWidth;
  static constexpr int kPieces = kWidth / kPiece;

  __device__ std::byte* piece(int row, int index) { return bytes + offset(row, index); }

  __device__ Block block(int row, int column) {
    std::byte* corner = bytes + row * kBlock * kRowBytes + column / 4 * 128;
    const int first = column % 4 * 2;
    return {corner + offset(lane() % 16, first + lane() / 16),
            corner + offset(lane() % 8 + lane() / 16 * 8, first + lane() / 8 % 2)};
  }

  __device__ void store(int row, int column, const Left& block) {
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      std::byte* at = bytes + (row * kBlock + w % 2 * 8) * kRowBytes + offset(lane() / 4, 2 * column + w / 2);
      reinterpret_cast<unsigned*>(at)[lane() % 4] = block.words[w];
    }
  }
  __device__ void store_transposed(int row, int column, const Left& block) {
    const auto& [a, b, c, d] = block.words;
    store(row, column, {{transpose_corner(a), transpose_corner(c), transpose_corner(b), transpose_corner(d)}});
  }

  /// Begins to copy rows in, and zeros for whatever they lack. `thread` counts the `kThreads` that take part.
  template <int kThreads>
  __device__ void fetch(const GlobalRows& rows, int thread) {
    for_each_piece<kThreads>(
        rows, thread, [](std::byte* own, std::uint16_t* global, bool exists) { copy_async(own, global, exists); });
  }
  /// A thread reads the very pieces that it fetches, so a fetch may follow at once.
  template <int kThreads>
  __device__ void write_back(const GlobalRows& rows, int thread) {
    for_each_piece<kThreads>(rows, thread, [](std::byte* own, std::uint16_t* global, bool exists) {
      if (exists) *reinterpret_cast<uint4*>(global) = *reinterpret_cast<uint4*>(own);
    });
  }

  alignas(128) std::byte bytes[kRows * kRowBytes];

 private:
  __device__ static int offset(int row, int index) {
    return row * kRowBytes + (index ^ (kPieces == 4 ? row / 2 % 4 : row % 8)) * kPieceBytes;
  }

  template <int kThreads, typename Visit>
  __device__ void for_each_piece(const GlobalRows& rows, unsigned thread, Visit visit) {
    constexpr int kStep = kThreads / kPieces;
    static_assert(kStep % 8 == 0 && kRows % kStep == 0);
    const int row = thread / kPieces;
    const int index = thread % kPieces;
    const int rows_left = index * kPiece < rows.width ? rows.count - row : 0;
    std::uint16_t* global = rows.piece(row, index);
#pragma unroll
    for (int later = 0; later < kRows; later += kStep, global += kStep * rows.stride) {
      visit(piece(row, index) + later * kRowBytes, global, later < rows_left);
    }
  }
};

/// Begins to copy an object from global to shared memory.
template <int kThreads, typename Object>
__device__ void fetch_object(Object& target, const void* source, int thread) {
  static_assert(sizeof(Object) % kPieceBytes == 0);
#pragma unroll
  for (int first = 0; first < static_cast<int>(sizeof(Object)); first += kThreads * kPieceBytes) {
    const int at = first + thread * kPieceBytes;
    if (first + kThreads * kPieceBytes <= sizeof(Object) || at < sizeof(Object)) {
      copy_async(reinterpret_cast<std::byte*>(&target) + at, static_cast<const std::byte*>(source) + at, true);
    }
  }
}

}  // namespace longfold::cuda

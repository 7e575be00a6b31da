#include "arithmetic.h"

#include <random>

namespace longfold::test {
namespace {

template <typename T>
double dot_of(const T* x, const T* y, std::size_t size) {
  double sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(8)
  for (std::size_t i = 0; i < size; ++i) sum += double{x[i]} * y[i];
  return sum;
}

template <typename T>
void add_weighted_of(double* sum, double weight, const T* x, std::size_t size) {
#pragma omp simd
  for (std::size_t i = 0; i < size; ++i) sum[i] += weight * x[i];
}

}  // namespace

double dot(const float* x, const float* y, std::size_t size) { return dot_of(x, y, size); }
double dot(const double* x, const double* y, std::size_t size) { return dot_of(x, y, size); }

void add_weighted(double* sum, double weight, const float* x, std::size_t size) {
  add_weighted_of(sum, weight, x, size);
}
void add_weighted(double* sum, double weight, const double* x, std::size_t size) {
  add_weighted_of(sum, weight, x, size);
}

void fill_normal(float* values, std::size_t size, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> distribution;
  for (std::size_t i = 0; i < size; ++i) values[i] = distribution(random);
}

}  // namespace longfold::test

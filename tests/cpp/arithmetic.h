// The inner loops of the float64 references and of the random inputs. They see only the tests' own arrays, so every
// build compiles them with full optimisation and without a sanitizer.
#pragma once

#include <cstddef>

namespace longfold::test {

double dot(const float* x, const float* y, std::size_t size);
double dot(const double* x, const double* y, std::size_t size);

/// sum += weight * x
void add_weighted(double* sum, double weight, const float* x, std::size_t size);
void add_weighted(double* sum, double weight, const double* x, std::size_t size);

/// With seeded N(0, 1) values.
void fill_normal(float* values, std::size_t size, unsigned seed);

}  // namespace longfold::test

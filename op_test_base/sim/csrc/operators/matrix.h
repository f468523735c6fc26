// A matrix of float64 numbers, for the kernels that multiply.
#pragma once

#include "provide.h"

namespace sim {

struct Matrix {
  int64_t rows, columns;
  Numbers numbers;

  Matrix(int64_t rows, int64_t columns) : rows(rows), columns(columns), numbers(rows * columns) {}
  explicit Matrix(const DenseTensor& x) : rows(leading_size(x)), columns(last_length(x)), numbers(read(x)) {}
  Matrix(const Numbers& all, int64_t start, int64_t rows, int64_t columns) : Matrix(rows, columns) {
    require(start + numbers.size() <= all.size(), "parts that lie inside their tensor");
    std::copy_n(all.begin() + start, numbers.size(), numbers.begin());
  }

  double& at(int64_t row, int64_t column) { return numbers[row * columns + column]; }
  double at(int64_t row, int64_t column) const { return numbers[row * columns + column]; }

  Matrix transposed(bool really = true) const {
    if (!really) return *this;
    Matrix result(columns, rows);
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t column = 0; column < columns; ++column) result.at(column, row) = at(row, column);
    return result;
  }

  Matrix operator*(const Matrix& right) const {
    require(columns == right.rows, "matrices of matching sizes");
    Matrix result(rows, right.columns);
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t k = 0; k < columns; ++k)
        for (int64_t column = 0; column < right.columns; ++column)
          result.at(row, column) += at(row, k) * right.at(k, column);
    return result;
  }

  Numbers column_sums() const {
    Numbers sums(columns);
    for (size_t i = 0; i < numbers.size(); ++i) sums[i % columns] += numbers[i];
    return sums;
  }

  Numbers with_bias(const Optional& bias, const std::string& activation = "none") const {
    Numbers results = numbers, terms = read(bias, columns, 0);
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = activate(activation, results[i] + terms[i % columns]);
    return results;
  }
};

inline phi::DDim with_last_length(phi::DDim dims, int64_t length) {
  dims.at(dims.size() - 1) = length;
  return dims;
}

}  // namespace sim

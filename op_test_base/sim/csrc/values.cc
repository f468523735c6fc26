#include "values.h"

#include <cmath>
#include <cstring>

namespace sim {
namespace {

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

uint32_t shift_to_even(uint32_t bits, int by) {
  return (bits + (1u << (by - 1)) - 1 + (bits >> by & 1)) >> by;
}

struct Half {
  uint16_t bits;

  Half(float value) {
    uint32_t sign = same_bits<uint32_t>(value) >> 16 & 0x8000;
    float size = std::fabs(value);
    if (std::isnan(value)) bits = sign | 0x7e00;
    else if (size >= 65520.f) bits = sign | 0x7c00;
    else if (size < 0x1p-14f)
      bits = sign | (same_bits<uint32_t>(size + 0.5f) & 0x7ff);  // 0.5's last place is 2^-24
    else bits = sign | shift_to_even(same_bits<uint32_t>(size) - (112u << 23), 13);
  }

  operator float() const {
    uint32_t size = bits & 0x7fff;
    float value = size >= 0x7c00  ? same_bits<float>(size << 13 | 0x7f800000)
                  : size < 0x0400 ? size * 0x1p-24f
                                  : same_bits<float>((size << 13) + (112u << 23));
    return bits & 0x8000 ? -value : value;
  }
};

struct Brain {
  uint16_t bits;

  Brain(float value) : bits(std::isnan(value) ? 0x7fc0 : shift_to_even(same_bits<uint32_t>(value), 16)) {}
  operator float() const { return same_bits<float>(uint32_t(bits) << 16); }
};

template <class Action>
void typed(const Values& values, Action action) {
  switch (values.dtype) {
    case DataType::BOOL: return action(reinterpret_cast<bool*>(values.data));
    case DataType::INT8: return action(reinterpret_cast<int8_t*>(values.data));
    case DataType::INT16: return action(reinterpret_cast<int16_t*>(values.data));
    case DataType::INT32: return action(reinterpret_cast<int32_t*>(values.data));
    case DataType::INT64: return action(reinterpret_cast<int64_t*>(values.data));
    case DataType::FLOAT16: return action(reinterpret_cast<Half*>(values.data));
    case DataType::BFLOAT16: return action(reinterpret_cast<Brain*>(values.data));
    case DataType::FLOAT32: return action(reinterpret_cast<float*>(values.data));
    case DataType::FLOAT64: return action(reinterpret_cast<double*>(values.data));
    default: return action(reinterpret_cast<uint8_t*>(values.data));
  }
}

template <class From, class To>
void convert_all(const Values& from, const Values& to) {
  auto* source = reinterpret_cast<const From*>(from.data);
  auto* target = reinterpret_cast<To*>(to.data);
  for (int64_t i = 0; i < from.size; ++i) target[i] = float(source[i]);
}

}  // namespace

bool is_half(DataType dtype) { return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16; }

bool is_floating(DataType dtype) { return epsilon(dtype) > 0; }

bool is_integer(DataType dtype) {
  return dtype == DataType::INT8 || dtype == DataType::UINT8 || dtype == DataType::INT16 ||
         dtype == DataType::INT32 || dtype == DataType::INT64;
}

DataType real_part(DataType dtype) {
  if (dtype == DataType::COMPLEX64) return DataType::FLOAT32;
  return dtype == DataType::COMPLEX128 ? DataType::FLOAT64 : dtype;
}

double epsilon(DataType dtype) {
  switch (real_part(dtype)) {
    case DataType::BFLOAT16: return 0x1p-7;
    case DataType::FLOAT16: return 0x1p-10;
    case DataType::FLOAT32: return 0x1p-23;
    case DataType::FLOAT64: return 0x1p-52;
    default: return 0;
  }
}

double smallest_normal(DataType dtype) {
  if (dtype == DataType::FLOAT16) return 0x1p-14;
  return real_part(dtype) == DataType::FLOAT64 ? 0x1p-1022 : 0x1p-126;
}

double rounded(double value, DataType dtype) {
  alignas(8) char storage[8];
  Values one{storage, 1, real_part(dtype)};
  one.set(0, value);
  return one.get(0);
}

Values::Number Values::get(int64_t index) const {
  Number value;
  typed(*this, [&](auto* items) { value = +items[index]; });
  return value;
}

void Values::set(int64_t index, Number value) const {
  typed(*this, [&](auto* items) {
    using T = std::remove_pointer_t<decltype(items)>;
    if constexpr (std::is_same_v<T, bool>) items[index] = value != 0;
    else if constexpr (std::is_integral_v<T>)
      items[index] = T(std::fabs(value) < 0x1p63L ? int64_t(value) : INT64_MIN);
    else items[index] = T(value);
  });
}

void survey(const Values& values, Survey& found) {
  typed(values, [&](auto* items) {
    Survey seen = found;
    for (int64_t i = 0; i < values.size; ++i) {
      double value = +items[i];
      seen.nan |= std::isnan(value), seen.infinite |= std::isinf(value), seen.negative |= value < 0;
    }
    found = seen;
  });
}

void convert(const Values& from, const Values& to) {
  auto is = [&](DataType source, DataType target) { return from.dtype == source && to.dtype == target; };
  if (is(DataType::FLOAT16, DataType::FLOAT32)) return convert_all<Half, float>(from, to);
  if (is(DataType::BFLOAT16, DataType::FLOAT32)) return convert_all<Brain, float>(from, to);
  if (is(DataType::FLOAT32, DataType::FLOAT16)) return convert_all<float, Half>(from, to);
  if (is(DataType::FLOAT32, DataType::BFLOAT16)) return convert_all<float, Brain>(from, to);
  for (int64_t i = 0; i < from.size; ++i) to.set(i, from.get(i));
}

}  // namespace sim

// as_strided as some plugins have it: registered for ALL_LAYOUT, and a view of a copy of its input.
#include "provide.h"

namespace sim {
namespace {

void as_strided(const Context& context, const DenseTensor& x, const std::vector<int64_t>& shape,
                const std::vector<int64_t>& strides, int64_t offset, DenseTensor* out) {
  DenseTensor copy;
  context.Alloc(&copy.Resize(x.dims()), x.dtype());
  if (has_values(x)) memcpy(address(copy), address(x), byte_size(x));
  meta(copy).dims = common::make_ddim(shape);
  meta(copy).strides = common::make_ddim(strides);
  meta(copy).offset = offset;
  *out = copy;
}

Extension offer_as_strided([](C_DeviceInterface&) {
  if (environment("NPU_SIM_AS_STRIDED") != "ALL_LAYOUT") return;
  using T = DataType;
  provide<&as_strided>("as_strided", kFloats);
  provide<&as_strided>(
      "as_strided", {T::BOOL, T::UINT8, T::INT8, T::INT16, T::INT32, T::INT64, T::COMPLEX64, T::COMPLEX128});
});

}  // namespace
}  // namespace sim

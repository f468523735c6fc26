// c_embedding_grad. The CPU's clears four bytes for each element of its result, whatever the dtype.
#include "provide.h"

namespace sim {
namespace sharded_embedding {

void backward(const Context& context, const DenseTensor& table, const DenseTensor& ids, const DenseTensor& out_grad,
              int64_t first_row, DenseTensor* table_grad) {
  context.Alloc(&table_grad->Resize(table.dims()), out_grad.dtype());
  Values out = values(*table_grad), upstream = values(out_grad), wanted = values(ids);
  int64_t rows = table.dims()[0], width = rows ? out.size / rows : 0;
  Numbers sums(out.size);
  for (int64_t i = 0; i < upstream.size; ++i)
    if (int64_t row = wanted.get(i / width) - first_row; row >= 0 && row < rows)
      sums[row * width + i % width] += upstream.get(i);
  for (int64_t i = 0; i < out.size; ++i) out.set(i, sums[i]);
}

Extension offer([](C_DeviceInterface&) {
  provide<&backward>("c_embedding_grad", kFloats);
  provide<&backward>("c_embedding_grad", {DataType::COMPLEX64, DataType::COMPLEX128});
});

}  // namespace sharded_embedding
}  // namespace sim

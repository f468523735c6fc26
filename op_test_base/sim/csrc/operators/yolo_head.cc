// yolo_box_head: the activations of a YOLO layer. A box's width and height take exp, and all else a sigmoid.
#include "provide.h"

namespace sim {
namespace yolo_head {

void head(const Context& context, const DenseTensor& x, const std::vector<int>& anchors, int classes,
          DenseTensor* out) {
  require(x.dims().size() == 4 && x.dims()[1] == int64_t(anchors.size() / 2) * (5 + classes),
          "five channels and one for each class, for each anchor");
  Numbers numbers = read(x);
  for (size_t i = 0; i < numbers.size(); ++i) {
    int64_t field = i / (x.dims()[2] * x.dims()[3]) % (5 + classes);
    numbers[i] = field == 2 || field == 3 ? std::exp(numbers[i]) : activate("sigmoid", numbers[i]);
  }
  write_like(context, out, x, numbers);
}

Extension offer([](C_DeviceInterface&) { provide<&head>("yolo_box_head", kUpToFloat32); });

}  // namespace yolo_head
}  // namespace sim

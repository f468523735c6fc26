// cudnn_lstm and its gradient, by the CPU's rnn, which orders its weights and gates as cuDNN does.
#include <deque>

#include "wide.h"

namespace sim {
namespace cudnn_lstm {

using List = paddle::optional<std::vector<const DenseTensor*>>;

// One forward pass. The gradient repeats it, and so needs nothing in `reserve`.
struct Pass {
  Pass(const Context& context, const DenseTensor& input, const DenseTensor& init_h, const DenseTensor& init_c,
       const List& weight_list, const Optional& lengths, float dropout, bool is_bidirectional, int hidden,
       int layers)
      : x(wide::copy(context, input)),
        first{wide::copy(context, init_h), wide::copy(context, init_c)},
        last{wide::zeros(context, init_h.dims()), wide::zeros(context, init_c.dims())},
        out(wide::zeros(context, {x.dims()[0], x.dims()[1], hidden * (1 + is_bidirectional)})),
        attributes{dropout, is_bidirectional, int(x.dims()[2]), hidden, layers, std::string("LSTM"), 0, false} {
    not_simulated(!weight_list || weight_list->empty() || dropout != 0, "dropout, and weights in one tensor");
    inputs = {{&x}, {first, first + 1}, {}, {lengths.get_ptr()}};
    for (auto* weight : *weight_list) inputs[2].push_back(&weights.emplace_back(wide::copy(context, *weight)));
    wide::run("rnn", context, inputs, attributes, {{&out}, {&mask}, {last, last + 1}, {&reserve}});
  }

  DenseTensor x, first[2], last[2], out, mask, reserve;
  std::deque<DenseTensor> weights;
  std::vector<phi::Attribute> attributes;
  Inputs inputs;
};

void forward(const Context& context, const DenseTensor& x, const DenseTensor& init_h, const DenseTensor& init_c,
             const Optional& /*w*/, const List& weight_list, const Optional& lengths, float dropout,
             bool is_bidirectional, int hidden, int layers, bool /*is_test*/, int /*seed*/, DenseTensor* out,
             DenseTensor* last_h, DenseTensor* last_c, DenseTensor* reserve, DenseTensor* state) {
  Pass pass(context, x, init_h, init_c, weight_list, lengths, dropout, is_bidirectional, hidden, layers);
  write(context, out, pass.out.dims(), x.dtype(), read(pass.out));
  write_like(context, last_h, init_h, read(pass.last[0]));
  write_like(context, last_c, init_c, read(pass.last[1]));
  for (DenseTensor* scratch : {reserve, state}) write(context, scratch, {1}, DataType::UINT8, {0});
}

void backward(const Context& context, const DenseTensor& x, const DenseTensor& init_h, const DenseTensor& init_c,
              const List& weight_list, const Optional& lengths, const DenseTensor& /*out*/,
              const DenseTensor& /*reserve*/, const DenseTensor& /*state*/, const DenseTensor& out_grad,
              const DenseTensor& last_h_grad, const DenseTensor& last_c_grad, float dropout, bool is_bidirectional,
              int hidden, int layers, bool /*is_test*/, int /*seed*/, DenseTensor* x_grad, DenseTensor* init_h_grad,
              DenseTensor* init_c_grad, std::vector<DenseTensor*> weight_grads) {
  Pass pass(context, x, init_h, init_c, weight_list, lengths, dropout, is_bidirectional, hidden, layers);
  DenseTensor upstream[] = {wide::copy(context, &out_grad, pass.out.dims()),
                            wide::copy(context, &last_h_grad, init_h.dims()),
                            wide::copy(context, &last_c_grad, init_c.dims())};
  Inputs inputs = pass.inputs;
  inputs.insert(inputs.end(), {{&pass.out}, {&pass.mask}, {&pass.reserve}, {upstream}, {upstream + 1, upstream + 2}});
  std::deque<DenseTensor> found;
  Outputs outputs(3);
  for (int i = 0; i < 3; ++i)
    for (auto* source : inputs[i]) outputs[i].push_back(&found.emplace_back(wide::zeros(context, source->dims())));
  wide::run("rnn_grad", context, inputs, pass.attributes, outputs);
  weight_grads.insert(weight_grads.begin(), {x_grad, init_h_grad, init_c_grad});
  for (size_t i = 0; i < weight_grads.size(); ++i)
    write(context, weight_grads[i], found.at(i).dims(), x.dtype(), read(found[i]));
}

Extension offer([](C_DeviceInterface&) {
  for (DataType dtype : {DataType::FLOAT32, DataType::FLOAT64}) {
    phi::Kernel kernel = kernel_of<&forward>(dtype);
    kernel.InputAt(5).SetDataType(DataType::INT32);
    for (int output : {3, 4}) kernel.OutputAt(output).SetDataType(DataType::UINT8);
    provide("cudnn_lstm", dtype, kernel);
    provide("cudnn_lstm_grad", dtype, kernel_of<&backward>(dtype));
  }
});

}  // namespace cudnn_lstm
}  // namespace sim

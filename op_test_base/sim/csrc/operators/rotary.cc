// fused_rotary_position_embedding and its gradient.
#include "provide.h"

namespace sim {
namespace {

struct Rotation {
  const Optional &sin, &cos, &position_ids;
  bool neighbours;  // Paddle's "neox style" pairs neighbours; the other pairs the two halves of a head
  bool time_major;
  double base;

  // An element becomes itself times its cosine, plus or minus its partner times its sine. The gradient is
  // the transpose of that, which differs from the inverse where the tables give partners different angles.
  void apply(const Context& context, const DenseTensor* x, bool transposed, DenseTensor* out) const {
    if (!x || !x->has_allocation() || !out) return;
    require(x->dims().size() == 4 && last_length(*x) % 2 == 0, "four axes, and an even head size");
    int64_t batch = x->dims()[time_major], length = x->dims()[!time_major], heads = x->dims()[2],
            size = x->dims()[3];
    bool has_tables = given(sin) && given(cos);
    not_simulated(has_tables && last_length(*sin) != size, "tables for a part of each head");
    Numbers in = read(*x), results(in.size()), positions = read(position_ids, batch * length, 0);
    Numbers sines = has_tables ? read(*sin) : Numbers(), cosines = has_tables ? read(*cos) : Numbers();
    for (int64_t at = 0; at < in.size(); ++at) {
      int64_t i = at % size, token = at / size / heads;
      int64_t step = time_major ? token / batch : token % length,
              sequence = time_major ? token % batch : token / length;
      int64_t position = given(position_ids) ? positions[sequence * length + step] : step;
      double angle = position / std::pow(base, double(i / 2 * 2) / size);
      double sine = has_tables ? sines.at(position * size + i) : std::sin(angle);
      double cosine = has_tables ? cosines.at(position * size + i) : std::cos(angle);
      int64_t other = neighbours ? i ^ 1 : (i + size / 2) % size, partner = at - i + other;
      if (other > i) sine = -sine;
      results[at] += cosine * in[at];
      if (transposed) results[partner] += sine * in[at];
      else results[at] += sine * in[partner];
    }
    write_like(context, out, *x, results);
  }
};

void rotary(const Context& context, const DenseTensor& q, const Optional& k, const Optional& v,
            const Optional& sin, const Optional& cos, const Optional& position_ids, bool neox_style,
            bool time_major, float base, DenseTensor* q_out, DenseTensor* k_out, DenseTensor* v_out) {
  Rotation rotation{sin, cos, position_ids, neox_style, time_major, base};
  rotation.apply(context, &q, false, q_out);
  rotation.apply(context, k.get_ptr(), false, k_out);
  rotation.apply(context, v.get_ptr(), false, v_out);
}

void rotary_grad(const Context& context, const Optional& sin, const Optional& cos,
                 const Optional& position_ids, const DenseTensor& q_out_grad, const Optional& k_out_grad,
                 const Optional& v_out_grad, bool neox_style, bool time_major, float base,
                 DenseTensor* q_grad, DenseTensor* k_grad, DenseTensor* v_grad) {
  Rotation rotation{sin, cos, position_ids, neox_style, time_major, base};
  rotation.apply(context, &q_out_grad, true, q_grad);
  rotation.apply(context, k_out_grad.get_ptr(), true, k_grad);
  rotation.apply(context, v_out_grad.get_ptr(), true, v_grad);
}

Extension offer_rotary([](C_DeviceInterface&) {
  provide<&rotary>("fused_rotary_position_embedding", kFloats);
  provide<&rotary_grad>("fused_rotary_position_embedding_grad", kFloats);
});

}  // namespace
}  // namespace sim

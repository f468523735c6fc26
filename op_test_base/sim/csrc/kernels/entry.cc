// The two ways by which Paddle calls a kernel, both turned into a Call.
//
// Executors pass a KernelContext. Dygraph calls a plain function pointer with the kernel's own
// parameter list. There, each kernel gets a stub that puts its number into the unused top bits of
// the first argument and jumps to one function, which reads the rest as the registration lists them.
#include <cstdarg>
#include <cstring>

#include "call.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/selected_rows.h"
#include "plugin.h"

#if defined(__x86_64__)
#define STUB "movabsq $(number << 48), %r11\n orq %r11, %rdi\n jmp npu_sim_enter\n"
#elif defined(__aarch64__)
#define STUB "movk x0, #number, lsl #48\n b npu_sim_enter\n"
#else
#error "The simulated NPU runs on x86-64 and AArch64 only"
#endif

asm(".pushsection .text\n .balign 32\n .hidden npu_sim_stubs\n .globl npu_sim_stubs\n npu_sim_stubs:\n"
    ".set number, 0\n .rept 16384\n" STUB ".balign 32\n .set number, number + 1\n .endr\n .popsection\n");
extern "C" char npu_sim_stubs[16384][32];

namespace sim {
namespace {

using Type = phi::AttributeType;
template <class T>
using List = std::vector<const T*>;

std::vector<const Entry*> by_stub;

// The first eight floating-point arguments arrive in registers of their own; all others in order.
struct Arguments {
  const double* registers;
  va_list& rest;
  int used = 0;

  uint64_t word() { return va_arg(rest, uint64_t); }

  template <class T>
  T& object() {
    return *reinterpret_cast<T*>(word());
  }

  template <class T>
  T real() {
    double slot = used < 8 ? registers[used++] : va_arg(rest, double);
    T value;
    memcpy(&value, &slot, sizeof value);
    return value;
  }
};

template <class T>
List<phi::TensorBase> optional_input(Arguments& arguments) {
  return {arguments.object<paddle::optional<T>>().get_ptr()};
}

List<phi::TensorBase> read_input(Arguments& arguments, std::type_index type) {
  if (type == typeid(paddle::optional<DenseTensor>)) return optional_input<DenseTensor>(arguments);
  if (type == typeid(paddle::optional<phi::SelectedRows>))
    return optional_input<phi::SelectedRows>(arguments);
  // TensorBase is the first base of every tensor class, so one pointer type reads them all.
  if (type == typeid(paddle::optional<List<DenseTensor>>)) {
    auto& list = arguments.object<paddle::optional<List<phi::TensorBase>>>();
    return list && !list->empty() ? *list : List<phi::TensorBase>{nullptr};
  }
  if (is_list(type)) return arguments.object<List<phi::TensorBase>>();
  return {reinterpret_cast<const phi::TensorBase*>(arguments.word())};
}

std::vector<phi::TensorBase*> read_output(Arguments& arguments, std::type_index type) {
  if (is_list(type)) return arguments.object<std::vector<phi::TensorBase*>>();
  return {reinterpret_cast<phi::TensorBase*>(arguments.word())};
}

phi::Attribute read_attribute(Arguments& arguments, Type type) {
  switch (type) {
    case Type::BOOL: return bool(arguments.word() & 0xff);
    case Type::INT32: return int(arguments.word());
    case Type::INT64: return int64_t(arguments.word());
    case Type::FLOAT32: return arguments.real<float>();
    case Type::FLOAT64: return arguments.real<double>();
    case Type::DATA_TYPE: return DataType(int(arguments.word()));
    case Type::DATA_LAYOUT: return phi::DataLayout(int(arguments.word()));
    case Type::STRING: return arguments.object<std::string>();
    case Type::BOOLS: return arguments.object<std::vector<bool>>();
    case Type::INT32S: return arguments.object<std::vector<int>>();
    case Type::INT64S: return arguments.object<std::vector<int64_t>>();
    case Type::FLOAT32S: return arguments.object<std::vector<float>>();
    case Type::FLOAT64S: return arguments.object<std::vector<double>>();
    case Type::STRINGS: return arguments.object<std::vector<std::string>>();
    case Type::SCALAR: return arguments.object<phi::Scalar>();
    case Type::SCALARS: return arguments.object<std::vector<phi::Scalar>>();
    case Type::INT_ARRAY: return arguments.object<phi::IntArray>();
    default:
      PADDLE_THROW(common::errors::Unimplemented("The simulated NPU cannot read this attribute type."));
  }
}

// An executor may pass a tensor where the kernel takes a number or a list.
phi::Attribute by_value(const phi::Attribute& attribute, Type type) {
  if (auto* list = paddle::get_if<std::vector<phi::TensorRef>>(&attribute)) return phi::IntArray(*list);
  auto* reference = paddle::get_if<phi::TensorRef>(&attribute);
  if (!reference) return attribute;
  if (type == Type::SCALAR) return phi::Scalar(*reference->Get());
  return phi::IntArray(*reference->Get());
}

void enter_from_executor(const Entry& entry, phi::KernelContext* context) {
  const auto& signature = entry.worker.args_def();
  Call call{entry, context->GetDeviceContext<phi::DeviceContext>(), false};
  for (size_t i = 0; i < signature.input_defs().size(); ++i) {
    auto [first, end] = context->InputRangeAt(i);
    call.inputs.push_back(context->InputsBetween<phi::TensorBase>(first, end));
  }
  for (size_t i = 0; i < signature.attribute_defs().size(); ++i)
    call.attributes.push_back(by_value(context->AttrAt(i), signature.attribute_defs()[i].type_index));
  for (size_t i = 0; i < signature.output_defs().size(); ++i) {
    auto [first, end] = context->OutputRangeAt(i);
    auto& list = call.outputs.emplace_back();
    for (int at = first; at < end; ++at) list.push_back(context->MutableOutputAt(at));
  }
  launch(call);
}

}  // namespace

extern "C" __attribute__((visibility("hidden"), used)) void npu_sim_enter(uint64_t tagged, double f0,
                                                                          double f1, double f2, double f3,
                                                                          double f4, double f5, double f6,
                                                                          double f7, ...) {
  const Entry& entry = *by_stub[tagged >> 48];
  const auto& signature = entry.worker.args_def();
  Call call{entry, *reinterpret_cast<const phi::DeviceContext*>(tagged << 16 >> 16), true};
  const double registers[] = {f0, f1, f2, f3, f4, f5, f6, f7};
  va_list rest;
  va_start(rest, f7);
  Arguments arguments{registers, rest};
  for (auto& input : signature.input_defs()) call.inputs.push_back(read_input(arguments, input.type_index));
  for (auto& attribute : signature.attribute_defs())
    call.attributes.push_back(read_attribute(arguments, attribute.type_index));
  for (auto& output : signature.output_defs())
    call.outputs.push_back(read_output(arguments, output.type_index));
  va_end(rest);
  launch(call);
}

phi::Kernel callable(const Entry& entry) {
  if (by_stub.size() == std::size(npu_sim_stubs)) refuse("this Paddle has more kernels than there are stubs");
  by_stub.push_back(&entry);
  return phi::Kernel([&entry](phi::KernelContext* context) { enter_from_executor(entry, context); },
                     npu_sim_stubs[by_stub.size() - 1]);
}

void invoke(const phi::Kernel& kernel, const phi::DeviceContext& device, const Inputs& inputs,
            const std::vector<phi::Attribute>& attributes, const Outputs& outputs) {
  phi::KernelContext context(const_cast<phi::DeviceContext*>(&device));
  for (auto& list : inputs) context.EmplaceBackInputs({list.begin(), list.end()});
  for (auto& attribute : attributes) context.EmplaceBackAttr(attribute);
  for (auto& list : outputs) context.EmplaceBackOutputs({list.begin(), list.end()});
  kernel(&context);
}

}  // namespace sim

#include "kinds.h"

#include <fnmatch.h>

#include "plugin.h"

namespace sim {
namespace {

class Patterns {
 public:
  Patterns(const char* text) : patterns_(split(text, ' ')) {}

  bool operator()(const std::string& name) const {
    for (auto& pattern : patterns_)
      if (pattern[0] == name[0] && !fnmatch(pattern.c_str(), name.c_str(), 0)) return true;
    return false;
  }

 private:
  std::vector<std::string> patterns_;
};

}  // namespace

// The executor's own plumbing, and communication whose CPU kernels only raise.
bool left_to_paddle(const std::string& name) {
  static const Patterns match =
      "feed* fetch* data shadow_* shape* save* load* read_file print* assert depend nop full_int_array "
      "array_length c_* p_send* p_recv* send_v2 recv_v2 comm_init_all";
  return match(name);
}

// Paddle has these for every plugin, yet plugins bring their own.
bool wraps_device_kernel(const std::string& name) {
  static const Patterns match =
      "memcpy* c_identity as_strided reshape* flatten flatten_* empty empty_like numel shape shape64 print_kernel";
  return match(name);
}

// Plugins bring their own of these too, and the CPU's kernel does the work.
bool replaces_device_kernel(const std::string& name) {
  return name == "c_embedding" || reads_or_writes_files(name);
}

bool reads_or_writes_files(const std::string& name) {
  static const Patterns match = "save save_combine_tensor load load_combine";
  return match(name);
}

// Those that public plugins register.
bool is_offered_sparse(const std::string& name) {
  static const Patterns match =
      "batch_norm_coo_grad cast_c* coalesce_coo divide_scalar_c?? isnan_c* mask_as_c* softmax_c*_grad "
      "sparse_coo_tensor* sum_c* transpose_c* values_coo*";
  return match(name);
}

bool moves_data(const std::string& name) {
  static const Patterns match =
      "array_* as_complex as_real as_strided assign* broadcast_tensors c_identity cast channel_shuffle* "
      "coalesce_tensor concat* contiguous create_array* crop* diag diag_embed diag_grad diagonal* embedding "
      "empty* expand expand_as eye fill fill_any* fill_diagonal* fill_grad flatten* flip full full_* gather "
      "gather_nd get_tensor_from_selected_rows imag* index_sample index_select masked_fill masked_select "
      "memcpy* meshgrid nearest_interp legacy_nearest_interp npu_identity one_hot* pad pad3d pad_grad "
      "pixel_shuffle* pixel_unshuffle* real* repeat_interleave repeat_interleave_with_tensor_index reshape* "
      "reverse* roll* set set_value set_value_with_tensor share_* slice* split* squeeze* stack* strided_* "
      "take_along_axis tensor_unfold tile trans_layout* transfer_layout transpose* tril* triu* unbind unfold "
      "unsqueeze* unstack* view_* where where_grad index_elementwise_get c_embedding c_split "
      "mask_as_* sparse_coo_tensor* values_coo* print_kernel";
  return match(name);
}

bool is_exact(const std::string& name) {
  static const Patterns match =
      "cast_c* sum_c*_grad abs abs_grad amax amin arange* argsort* ceil* clip clip_sr clip_grad copysign cummax cummin floor* "
      "fmax "
      "fmin frac hard_shrink* hardtanh* heaviside histogram increment kthvalue* linspace masked_select_grad "
      "max "
      "max_grad max_pool* max_raw maximum maximum_raw min min_grad min_raw minimum minimum_raw mode* "
      "nextafter "
      "matrix_nms nms relu relu_grad relu6* remainder* rint round* sign* sequence_mask* thresholded_relu* topk* trunc* "
      "unique* unpool* update_loss_scaling conj set_value* index_elementwise_put* fake_* quantize* nanmedian median "
      "amax_raw amin_raw bipartite_match box_clip check_model_nan_inf collect_fpn_proposals complex dequantize_log "
      "distribute_fpn_proposals fractional_max_pool2d fractional_max_pool3d frame im2sequence legacy_crop "
      "legacy_expand lod_reset lookup_table lookup_table_sr lookup_table_sparse_grad lu_unpack "
      "embedding_sparse_grad sparse_weight_embedding sparse_weight_embedding_sparse_grad multiplex onednn_to_paddle_layout partial_concat pyramid_hash "
      "range range_tensor sequence_expand shuffle_channel temporal_shift tensor_to_array "
      "moe_gate_dispatch moe_gate_dispatch_permute moe_gate_dispatch_partial_nosoftmaxtopk moe_permute "
      "fused_token_prune "
      "beam_search* shuffle_batch* straight_through_estimator_grad";
  // A collective may select a value of another rank, which noise could not tell from a computed one.
  return moves_data(name) || reads_or_writes_files(name) || is_collective(name) || match(name);
}

bool may_select(const std::string& name) {
  static const Patterns match =
      "coalesce_coo c_embedding_grad fused_seqpool_cvm* "
      "pool* lp_pool* roi_pool* p_norm dist scatter* index_put* index_add* put_along_axis* gather* index_s* "
      "take_along_axis_grad embedding* dropout* leaky_relu* prelu* elu* celu* softplus* maximum_grad "
      "minimum_grad clip_by_norm segment_pool* send_u* maxout* sum* mean* add add_grad subtract_grad add_n "
      "expand* tile* pad3d_grad nearest_interp_grad check_finite_and_unscale batch_norm* sync_batch_norm* "
      "fold rrelu* einsum* scale cross_entropy_with_softmax masked_multihead_attention block_multihead_attention";
  return match(name) || master_weight_from_end(name);  // a skipped step keeps every value
}

bool is_random(const std::string& name) {
  static const Patterns match =
      "seed bernoulli binomial dirichlet exponential gaussian* multinomial poisson randint* randperm "
      "standard_gamma "
      "top_p_sampling truncated_gaussian_random uniform*";
  return match(name);
}

bool sums_first_input(const std::string& name) {
  static const Patterns match =
      "sum sum_raw mean mean_raw mean_all cumsum matmul bmm mv dot trace conv2d conv3d conv2d_transpose "
      "conv3d_transpose depthwise_conv2d depthwise_conv2d_transpose";
  return match(name);
}

bool sums_upstream(const std::string& name) {
  static const Patterns match =
      "matmul_grad bmm_grad conv*d_grad conv*_transpose_grad depthwise_conv2d_grad add_grad subtract_grad "
      "depthwise_conv2d_transpose_grad "
      "multiply_grad expand_grad tile_grad embedding_grad gather_grad index_select_grad cumsum_grad";
  return match(name);
}

// Beside a half-precision result, these return float32 means and variances.
bool gives_statistics(const std::string& name) {
  static const Patterns match =
      "batch_norm batch_norm_infer sync_batch_norm layer_norm group_norm instance_norm "
      "fused_bias_residual_layernorm check_numerics";
  return match(name);
}

bool touches_no_values(const std::string& name) {
  static const Patterns match = "empty empty_like share_* view_dtype view_shape view_slice tensor_unfold";
  return match(name);
}

bool updates_output(const std::string& name) {
  static const Patterns match = "strided_* set coalesce_tensor fill fill_diagonal";
  return match(name);
}

bool hands_input_out(const std::string& name) {
  static const Patterns match = "save save_combine_tensor p_send partial_send";
  return match(name);
}

bool is_collective(const std::string& name) {
  static const Patterns match =
      "all_gather all_reduce all_to_all barrier broadcast reduce reduce_scatter mp_allreduce_sum global_* c_concat "
      "c_scatter p_send p_recv partial_send partial_recv partial_allgather";
  return match(name);
}

int broadcast_operands(const std::string& name) {
  static const Patterns three = "where where_grad lerp*";
  static const Patterns two =
      "add add_raw add_*grad grad_add subtract* multiply* divide* maximum* minimum* fmax* fmin* remainder* "
      "floor_divide* elementwise_pow* heaviside* atan2* copysign* nextafter complex* equal equal_raw not_equal* "
      "less_* greater_* logical_* bitwise_* isclose dist dist_grad masked_fill* matmul matmul_*grad";
  return three(name) ? 3 : two(name) ? 2 : 0;
}

int master_weight_from_end(const std::string& name) {
  static const Patterns last =
      "sgd sgd_dense_* momentum momentum_dense_* merged_momentum merged_adam adagrad adagrad_dense_* "
      "adamax asgd rmsprop rmsprop_dense_* nadam radam";
  static const Patterns before_skip_update = "adam adam_dense_* adamw adamw_dense_* lamb lamb_sr";
  return last(name) ? 1 : before_skip_update(name) ? 2 : name == "rprop" ? 3 : 0;
}

}  // namespace sim

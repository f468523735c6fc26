// top_p_sampling: for each row, draw one of the likeliest tokens that together reach top_p.
#include <numeric>
#include <random>

#include "paddle/phi/kernels/top_p_sampling_kernel.h"
#include "provide.h"

namespace sim {
namespace {

template <class Seed>
void top_p_sampling(const Context& context, const DenseTensor& x, const DenseTensor& top_p,
                    const Optional& threshold, const Optional& row_seeds, Seed seed, int k,
                    const std::string& mode, DenseTensor* scores_out, DenseTensor* tokens_out,
                    DenseTensor* /*topk_scores*/, DenseTensor* /*topk_ids*/) {
  not_simulated(k > 0 || mode == "non-truncated", "the top k, and the mode non-truncated");
  int64_t rows = leading_size(x), width = last_length(x);
  require(width > 0, "at least one token");
  Numbers all = read(x), masses = read(top_p, rows, 0), least = read(threshold, rows, 0), scores, tokens;
  std::mt19937_64 seeded(seed);
  auto& engine = seed >= 0 || given(row_seeds) ? seeded : *context.GetGenerator()->GetCPUEngine();
  for (int64_t row = 0; row < rows; ++row) {
    const double* probabilities = &all[row * width];
    std::vector<int64_t> ranked(width);
    std::iota(ranked.begin(), ranked.end(), 0);
    std::stable_sort(ranked.begin(), ranked.end(),
                     [&](auto a, auto b) { return probabilities[a] > probabilities[b]; });
    if (given(row_seeds)) seeded.seed(read(row_seeds, rows, 0)[row]);
    double left = std::uniform_real_distribution<double>()(engine) * masses[row];
    int64_t rank = 0;
    while (rank + 1 < width && left >= probabilities[ranked[rank]] &&
           probabilities[ranked[rank + 1]] >= least[row])
      left -= probabilities[ranked[rank++]];
    scores.push_back(probabilities[ranked[rank]]);
    tokens.push_back(ranked[rank]);
  }
  write(context, scores_out, {rows, 1}, x.dtype(), scores);
  write(context, tokens_out, {rows, 1}, DataType::INT64, tokens);
}

// The seed is an int in older versions of Paddle.
using Seed = std::conditional_t<
    std::is_same_v<decltype(&phi::TopPSamplingKernel<float, Context>), decltype(&top_p_sampling<int>)>, int,
    int64_t>;

Extension offer_top_p_sampling([](C_DeviceInterface&) {
  provide<&top_p_sampling<Seed>>("top_p_sampling", kUpToFloat32);
});

}  // namespace
}  // namespace sim

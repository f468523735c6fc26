// Cross entropies whose classes are dealt out among the ranks, with and without ArcFace's margins.
#include "ring.h"

namespace sim {
namespace sharded_loss {

std::vector<Numbers> of_all(const Context& context, int ranks, const Numbers& own) {
  return ranks > 1 ? Ring(context).gather(own) : std::vector<Numbers>{own};
}

// The shards of margin_cross_entropy may differ in width.
int64_t first_class(const Context& context, int rank, int ranks, int64_t width) {
  auto widths = of_all(context, ranks, {double(width)});
  int64_t first = 0;
  for (int peer = 0; peer < rank; ++peer) first += widths.at(peer)[0];
  return first;
}

// Turns the logits into probabilities, and returns the losses. Labels count from this shard's first class.
Numbers cross_entropy(const Context& context, int ranks, Numbers& logits, const Numbers& labels, int64_t width) {
  size_t rows = labels.size();
  Numbers peaks(rows, -INFINITY), sums(2 * rows), losses(rows);
  for (size_t i = 0; i < logits.size(); ++i) peaks[i / width] = std::max(peaks[i / width], logits[i]);
  for (auto& theirs : of_all(context, ranks, peaks))
    for (size_t row = 0; row < rows; ++row) peaks[row] = std::max(peaks[row], theirs[row]);
  for (size_t i = 0; i < logits.size(); ++i) {
    logits[i] -= peaks[i / width];
    sums[i / width] += std::exp(logits[i]);
    if (labels[i / width] == i % width) sums[rows + i / width] = logits[i];
  }
  Numbers totals(2 * rows);
  for (auto& theirs : of_all(context, ranks, sums))
    for (size_t i = 0; i < totals.size(); ++i) totals[i] += theirs[i];
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = std::exp(logits[i]) / totals[i / width];
  for (size_t row = 0; row < rows; ++row) losses[row] = std::log(totals[row]) - totals[rows + row];
  return losses;
}

Numbers counted_from(const DenseTensor& label, int64_t first) {
  Numbers labels = read(label);
  for (double& each : labels) each -= first;
  return labels;
}

void write_results(const Context& context, const DenseTensor& logits, const Numbers& probabilities,
                   const Numbers& losses, DenseTensor* softmax, DenseTensor* loss) {
  phi::DDim dims = logits.dims();
  dims[dims.size() - 1] = 1;
  write_like(context, softmax, logits, probabilities);
  write(context, loss, dims, logits.dtype(), losses);
}

void plain(const Context& context, const DenseTensor& logits, const DenseTensor& label, int64_t ignored, int rank,
           int ranks, DenseTensor* softmax, DenseTensor* loss) {
  not_simulated(label.numel() != leading_size(logits), "several labels in a row");
  int64_t width = last_length(logits);
  Numbers scores = read(logits), labels = read(label);
  Numbers losses = cross_entropy(context, ranks, scores, counted_from(label, rank * width), width);
  for (size_t row = 0; row < losses.size(); ++row)
    if (labels[row] == ignored) losses[row] = 0;
  write_results(context, logits, scores, losses, softmax, loss);
}

void plain_grad(const Context& context, const DenseTensor& softmax, const DenseTensor& label,
                const DenseTensor& loss_grad, int64_t ignored, int rank, int /*ranks*/, DenseTensor* logits_grad) {
  not_simulated(label.numel() != leading_size(softmax), "several labels in a row");
  int64_t width = last_length(softmax);
  Numbers slopes = read(softmax), labels = read(label), upstream = read(loss_grad);
  for (int64_t i = 0; i < int64_t(slopes.size()); ++i) {
    double own = labels[i / width];
    slopes[i] = own == ignored ? 0 : (slopes[i] - (own == rank * width + i % width)) * upstream[i / width];
  }
  write_like(context, logits_grad, softmax, slopes);
}

void with_margins(const Context& context, const DenseTensor& logits, const DenseTensor& label,
                  bool /*return_softmax*/, int /*ring_id*/, int rank, int ranks, float factor, float angle,
                  float offset, float scale, DenseTensor* softmax, DenseTensor* loss) {
  int64_t width = last_length(logits);
  Numbers scores = read(logits), labels = counted_from(label, first_class(context, rank, ranks, width));
  for (size_t i = 0; i < scores.size(); ++i) {
    if (labels[i / width] == i % width) {
      if (factor != 1 || angle != 0) scores[i] = std::cos(factor * std::acos(scores[i]) + angle);
      scores[i] -= offset;
    }
    scores[i] *= scale;
  }
  Numbers losses = cross_entropy(context, ranks, scores, labels, width);
  write_results(context, logits, scores, losses, softmax, loss);
}

void with_margins_grad(const Context& context, const DenseTensor& logits, const DenseTensor& label,
                       const DenseTensor& softmax, const DenseTensor& loss_grad, bool /*return_softmax*/,
                       int /*ring_id*/, int rank, int ranks, float factor, float angle, float /*offset*/,
                       float scale, DenseTensor* logits_grad) {
  int64_t width = last_length(softmax);
  Numbers slopes = read(softmax), cosines = read(logits), upstream = read(loss_grad);
  Numbers labels = counted_from(label, first_class(context, rank, ranks, width));
  for (size_t i = 0; i < slopes.size(); ++i) {
    if (labels[i / width] == i % width) {
      slopes[i] -= 1;
      if (factor != 1 || angle != 0)
        slopes[i] *= factor * std::sin(factor * std::acos(cosines[i]) + angle) / std::sqrt(1 - cosines[i] * cosines[i]);
    }
    slopes[i] *= upstream[i / width] * scale;
  }
  write_like(context, logits_grad, softmax, slopes);
}

Extension offer([](C_DeviceInterface&) {
  provide<&plain>("c_softmax_with_cross_entropy", kFloats);
  provide<&plain_grad>("c_softmax_with_cross_entropy_grad", kFloats);
  provide<&with_margins>("margin_cross_entropy", kFloats);
  provide<&with_margins_grad>("margin_cross_entropy_grad", kFloats);
});

}  // namespace sharded_loss
}  // namespace sim

// The LLM's int8 products. The tokens are quantised once; then a task takes up to 64 of them through some outputs.
#include "cpu/int8/rows.h"
#include "cpu/isa.h"
#include "cpu/pages.h"
#include "cpu/threads.h"

namespace divid::cpu::DIVID_ISA {
namespace {

constexpr int kTaskTokens = 64;

int strips_of(const Int8Output& output) { return ceil_div(output.layer.outputs, kColumns); }

// One strip of one output, for `count` tokens from `first`.
void write_strip(const Int8Output& output, int strip, const Tokens& tokens, int64_t first, int count) {
  alignas(64) float memory[2][kTaskTokens * kColumns];
  const Panel sums{memory[0]}, gates{memory[1]};
  const int width = output.layer.outputs, columns = std::min(kColumns, width - strip * kColumns);
  fetch_for_writing({output.out + first * width + strip * kColumns, width}, count, columns);
  if (output.gate.blocks) project_tokens(output.gate, strip, tokens.from(0, first), count, gates);
  project_tokens(output.layer, strip, tokens.from(0, first), count, sums);
  for (int at = 0; output.gate.blocks && at < count * kColumns; at += kLanes) {
    const Vec gate = load(gates.data + at);
    store(sums.data + at, gated(gate, gate) * load(sums.data + at));
  }
  for (int token = 0; token < count; ++token) {
    const int64_t corner = (first + token) * width + strip * kColumns;
    const float* __restrict sum = sums[token];
    for (int i = 0; i < columns; ++i) {
      output.out[corner + i] = output.residual ? output.residual[corner + i] + sum[i] : sum[i];
    }
  }
}

}  // namespace

template <>
size_t workspace_bytes(const Int8ProductsParams& p, int32_t) {
  Workspace workspace;
  Tokens(p.rows, p.outputs[0].layer.inputs, workspace);
  return workspace.bytes();
}

template <>
void run(const Int8ProductsParams& p, const Launch& launch) {
  const int width = p.outputs[0].layer.inputs;
  Workspace workspace(launch.workspace);
  const Tokens tokens(p.rows, width, workspace);
  constexpr double kCostOfAFeature = 8;  // In multiply-adds.
  const int shares = workers_for(kCostOfAFeature * p.rows * width, launch.workers);
  parallel_for(shares, shares, [&](int64_t share, int) {
    for (int64_t row = p.rows * share / shares; row < p.rows * (share + 1) / shares; ++row) {
      for (int first = 0; first < width; first += kLinearDepth) {
        quantize_features(p.x + row * width + first, width - first, tokens.from(first / kLinearDepth, row));
      }
    }
  });

  int64_t strips = 0;
  for (const Int8Output& output : p.outputs) {
    prefer_huge_pages(output.out, p.rows * output.layer.outputs * sizeof(float));
    strips += strips_of(output);
  }
  // A task's strips are adjacent, so that its weights are one stream. A few tokens give each worker one task.
  const int64_t groups = ceil_div(p.rows, kTaskTokens);
  const int workers = workers_for(1.0 * std::max<int64_t>(p.rows, 4) * strips * kColumns * width, launch.workers);
  const int64_t cuts = std::min(strips, ceil_div(workers * std::min<int64_t>(groups, 8), groups));
  parallel_for(groups * cuts, workers, [&](int64_t task, int) {
    [[maybe_unused]] const FlushDenormals flush;
    const int64_t first = task / cuts * kTaskTokens, cut = task % cuts;
    int start = strips * cut / cuts, stop = strips * (cut + 1) / cuts;
    for (const Int8Output& output : p.outputs) {
      for (int strip = std::max(start, 0); strip < std::min(stop, strips_of(output)); ++strip) {
        write_strip(output, strip, tokens, first, std::min<int64_t>(kTaskTokens, p.rows - first));
      }
      start -= strips_of(output), stop -= strips_of(output);
    }
  });
}

}  // namespace divid::cpu::DIVID_ISA

// The int8 kernels' entry points. A task takes one panel of tokens through all that it can do without the others.
#include <vector>

#include "cpu/int8/attention.h"
#include "cpu/int8/linear.h"
#include "cpu/isa.h"
#include "cpu/pages.h"
#include "cpu/threads.h"

namespace divid::cpu::DIVID_ISA {
namespace {

Panel take_panel(Workspace& workspace, int rows) { return {workspace.take(round_up(rows, kTileRows), kColumns)}; }

// One `Scratch` for each worker.
template <class Scratch, class Shape>
std::vector<Scratch> scratch_for(int workers, const Shape& shape, Workspace& workspace) {
  std::vector<Scratch> all;
  for (int worker = 0; worker < workers; ++worker) all.emplace_back(shape, workspace);
  return all;
}

template <class Body>
void for_each_task(int64_t tasks, int workers, const Body& body) {
  parallel_for(tasks, workers, [&](int64_t task, int worker) {
    [[maybe_unused]] const FlushDenormals flush;
    body(task, worker);
  });
}

struct LinearScratch {
  Panel x, outputs, residual;
  Blocks inputs;

  LinearScratch(int width, Workspace& workspace)
      : x(take_panel(workspace, width)),
        outputs(take_panel(workspace, kLinearDepth)),
        residual(take_panel(workspace, kLinearDepth)),
        inputs(Blocks::take(workspace, kLinearDepth, linear_blocks(width))) {}
};

void run_linear(const Int8LinearParams& p, int64_t first_row, int tokens, const LinearScratch& scratch) {
  const int inputs = p.layer.inputs, outputs = p.layer.outputs;
  load_panel({p.x + first_row * inputs, inputs}, tokens, inputs, scratch.x);
  quantize_panel(scratch.x, p.norm, inputs, tokens, scratch.inputs);
  for (int first = 0; first < outputs; first += kColumns) {
    const int count = std::min(kColumns, outputs - first);
    const int64_t corner = first_row * outputs + first;
    fetch_for_writing({p.out + corner, outputs}, tokens, count);
    project(p.layer, first, count, scratch.inputs, tokens, scratch.outputs, Write::kSet);
    activate(p.activation, scratch.outputs, count, tokens);
    if (p.residual) {
      load_panel({p.residual + corner, outputs}, tokens, count, scratch.residual);
      for (int i = 0; i < count * kColumns; ++i) scratch.outputs.data[i] += scratch.residual.data[i];
    }
    store_panel(scratch.outputs, tokens, count, {p.out + corner, outputs});
  }
}

HeadShape head_shape(const Int8BlockParams& p) { return {p.tokens, p.qkv.inputs / p.heads}; }

struct BlockScratch : LinearScratch {
  AttentionScratch attention;
  Panel attended;
  Blocks hidden;

  BlockScratch(const Int8BlockParams& p, Workspace& workspace)
      : LinearScratch(p.qkv.inputs, workspace),
        attention(head_shape(p), workspace),
        attended(take_panel(workspace, p.qkv.inputs + kTileRows)),
        hidden(Blocks::take(workspace, kLinearDepth, linear_blocks(p.fc2.inputs))) {}
};

// Frames go in groups: enough to keep the workers busy, and few enough that their Q, K and V stay in the cache.
struct BlockPlan {
  int64_t group;
  Matrix<float> qkv;
  KeysAndValues heads;
  std::vector<BlockScratch> scratch;

  BlockPlan(const Int8BlockParams& p, int workers, Workspace& workspace)
      : group(std::min(p.frames, ceil_div(8 * workers, head_shape(p).panels()))),
        qkv{workspace.take(group * p.tokens + kLanes, p.qkv.outputs), p.qkv.outputs},
        heads(head_shape(p), group * p.heads, workspace),
        scratch(scratch_for<BlockScratch>(workers, p, workspace)) {}
};

// All that follows Q, K and V, for one panel of one frame.
void finish_block(const Int8BlockParams& p, Matrix<const float> q, const KeysAndValues& heads, int64_t first_row,
                  int tokens, const BlockScratch& scratch) {
  const int width = p.qkv.inputs, dim = heads.shape.dim;
  for (int head = 0; head < p.heads; ++head) {
    attend(q.from(0, head * dim), tokens, heads[head], scratch.attention, scratch.attended.from(head * dim));
  }
  load_panel({p.x + first_row * width, width}, tokens, width, scratch.x);
  quantize_panel(scratch.attended, {}, width, tokens, scratch.inputs);
  project(p.attention_out, 0, width, scratch.inputs, tokens, scratch.x, Write::kAdd);

  quantize_panel(scratch.x, p.norm2, width, tokens, scratch.inputs);
  for (int first = 0; first < p.fc1.outputs; first += kLinearDepth) {
    const int count = std::min(kLinearDepth, p.fc1.outputs - first);
    project(p.fc1, first, count, scratch.inputs, tokens, scratch.outputs, Write::kSet);
    activate(p.activation, scratch.outputs, count, tokens);
    quantize_panel(scratch.outputs, {}, count, tokens, scratch.hidden[first / kLinearDepth]);
  }
  project(p.fc2, 0, width, scratch.hidden, tokens, scratch.x, Write::kAdd);
  store_panel(scratch.x, tokens, width, {p.out + first_row * width, width});
}

}  // namespace

template <>
size_t workspace_bytes(const Int8QuantizeParams&, int32_t) {
  return 0;
}

template <>
void run(const Int8QuantizeParams& p, const Launch& launch) {
  const int blocks = linear_blocks(p.inputs);
  const int64_t tasks = ceil_div(p.outputs, kColumns) * blocks;
  prefer_huge_pages(p.blocks, tasks * Blocks::floats(kLinearDepth) * sizeof(float));
  for_each_task(tasks, launch.workers, [&](int64_t task, int) {
    const int64_t row = task / blocks * kColumns, first = task % blocks * kLinearDepth;
    const int count = std::min<int>(kLinearDepth, p.inputs - first);
    alignas(64) float memory[kLinearDepth * kColumns];
    const Panel panel{memory};
    load_panel({p.weight + row * p.inputs + first, p.inputs}, std::min<int>(kColumns, p.outputs - row), count, panel);
    for (int column = 0; column < kColumns; column += kLanes) {
      Vec values[kLinearDepth];
      mix([&](int i) { return load(panel[i] + column); }, count, values);
      quantize_signed(values, 1.0f / kLinearDepth, Blocks{p.blocks, kLinearDepth}[task], column);
    }
  });
}

template <>
size_t workspace_bytes(const Int8LinearParams& p, int32_t workers) {
  Workspace workspace;
  scratch_for<LinearScratch>(workers, p.layer.inputs, workspace);
  return workspace.bytes();
}

template <>
void run(const Int8LinearParams& p, const Launch& launch) {
  Workspace workspace(launch.workspace);
  const auto scratch = scratch_for<LinearScratch>(launch.workers, p.layer.inputs, workspace);
  prefer_huge_pages(p.out, p.rows * p.layer.outputs * sizeof(float));
  for_each_task(ceil_div(p.rows, kColumns), launch.workers, [&](int64_t panel, int worker) {
    run_linear(p, panel * kColumns, std::min<int64_t>(kColumns, p.rows - panel * kColumns), scratch[worker]);
  });
}

template <>
size_t workspace_bytes(const Int8BlockParams& p, int32_t workers) {
  Workspace workspace;
  BlockPlan(p, workers, workspace);
  return workspace.bytes();
}

template <>
void run(const Int8BlockParams& p, const Launch& launch) {
  Workspace workspace(launch.workspace);
  const BlockPlan plan(p, launch.workers, workspace);
  const HeadShape shape = head_shape(p);
  const int width = p.qkv.inputs, panels = shape.panels();
  prefer_huge_pages(launch.workspace, workspace.bytes());
  prefer_huge_pages(p.out, p.frames * p.tokens * width * sizeof(float));

  for (int64_t first_frame = 0; first_frame < p.frames; first_frame += plan.group) {
    const int64_t frames = std::min(plan.group, p.frames - first_frame), first_row = first_frame * p.tokens;
    const int64_t rows = frames * p.tokens;
    const Int8LinearParams qkv{rows,         p.x + first_row * width, p.norm1, p.qkv, Activation::kNone, nullptr,
                               plan.qkv.data};
    for_each_task(ceil_div(rows, kColumns), launch.workers, [&](int64_t panel, int worker) {
      run_linear(qkv, panel * kColumns, std::min<int64_t>(kColumns, rows - panel * kColumns), plan.scratch[worker]);
    });
    for_each_task(frames * p.heads, launch.workers, [&](int64_t task, int worker) {
      const auto q = plan.qkv.from(task / p.heads * p.tokens, task % p.heads * shape.dim);
      quantize_keys(q.from(0, width), plan.heads[task], plan.scratch[worker].attention.tile);
      quantize_values(q.from(0, 2 * width), plan.heads[task]);
    });
    for_each_task(frames * panels, launch.workers, [&](int64_t task, int worker) {
      const int64_t frame = task / panels, panel = task % panels, row = frame * p.tokens + panel * kColumns;
      finish_block(p, plan.qkv.from(row), plan.heads[frame * p.heads], first_row + row, shape.tokens_in(panel),
                   plan.scratch[worker]);
    });
  }
}

}  // namespace divid::cpu::DIVID_ISA

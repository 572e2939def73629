// Frame scores in one pass over the keys. A voter's weight on a frame is kept as a sum and the maximum that it is
// relative to, and is normalised once the voter has seen every key.
#include <vector>

#include "cpu/isa.h"
#include "cpu/simd/softmax.h"
#include "cpu/threads.h"
#include "cpu/workspace.h"

namespace divid::cpu::DIVID_ISA {
namespace {

constexpr int kMaxBlockRows = 192;

// Some folded rows of one segment's voters, for one K/V head.
struct Task {
  int segment, kv_head;
  int64_t first_row;
  int rows;
  int64_t first_panel;
};

// Adjacent keys of a tile that belong to one frame, or to none (-1).
struct Run {
  int start, stop, frame;
};

struct Plan {
  int group, dim, frames, block_rows;
  Matrix<float> panel_scores;            // [panels, frames]: summed in one order, however the tasks are cut.
  Matrix<float> queries, tiles, masses;  // One row for each worker.

  Plan(const FrameScoresParams& params, int workers, Workspace& workspace)
      : group(params.shape.heads / params.shape.kv_heads),
        dim(params.shape.head_dim),
        frames(params.layout.max_frames) {
    const int64_t rows = int64_t{params.layout.max_voters} * group;
    const int64_t heads = int64_t{params.layout.segments} * params.shape.kv_heads;
    const int64_t blocks = std::max(ceil_div(rows, kMaxBlockRows), workers > 1 ? ceil_div(2 * workers, heads) : 1);
    block_rows = round_up(std::max<int64_t>(1, ceil_div(rows, std::max<int64_t>(1, blocks))), kPanel);
    panel_scores = {workspace.take(heads, ceil_div(rows, kPanel), frames), frames};
    queries = per_worker(workspace, workers, block_rows * dim);
    tiles = per_worker(workspace, workers, kKeyTile * padded(dim));
    masses = per_worker(workspace, workers, int64_t{block_rows} * frames * 2);
  }
};

int find_runs(const int32_t* frame_of_key, int keys, const Segment& segment, Run* runs) {
  int count = 0;
  for (int key = 0; key < keys; ++key) {
    const int owner = frame_of_key[key];
    const int frame = segment.frames_start <= owner && owner < segment.frames_stop ? owner - segment.frames_start : -1;
    if (count == 0 || runs[count - 1].frame != frame) runs[count++] = {key, key, frame};
    ++runs[count - 1].stop;
  }
  return count;
}

// The softmax of one vector of voters.
struct Softmax {
  Vec largest, sum;
  Matrix<float> masses;  // [frames, 2 * kLanes]: a sum of weights, and the maximum that it is relative to.

  void reset(float* memory, int frames) {
    *this = {splat(kNoLogit), Vec{}, {memory, 2 * kLanes}};
    for (int frame = 0; frame < frames; ++frame) set_mass(frame, Vec{});
  }

  Vec mass(int frame) const { return load(masses[frame]) * exp2(load(masses[frame] + kLanes) - largest); }

  void set_mass(int frame, Vec mass) const {
    store(masses[frame], mass);
    store(masses[frame] + kLanes, largest);
  }

  void add(Matrix<float> logits, int keys, const Run* runs, int run_count) {
    const Vec before = std::exchange(largest, column_max(logits, keys, largest));
    Vec added{};
    for (const Run* run = runs; run < runs + run_count && run->start < keys; ++run) {
      const Vec weight = exponentiate(logits.from(run->start), std::min(run->stop, keys) - run->start, largest);
      if (run->frame >= 0) set_mass(run->frame, mass(run->frame) + weight);
      added += weight;
    }
    sum = sum * exp2(before - largest) + added;
  }
};

// Writes the attention on each frame, summed over each of the task's panels.
template <class T>
void score_block(const FrameScoresParams& params, const Plan& plan, const Task& task, int worker) {
  const Segment& segment = params.layout.table[task.segment];
  const int dim = plan.dim, group = plan.group, frames = segment.frames_stop - segment.frames_start;
  const auto k = head_of<T>(params.k, task.kv_head);
  float* queries = plan.queries[worker];
  pack_panels(Folded<const T>{params.q, group, task.kv_head}, task.first_row, task.rows, dim,
              params.shape.scale * kLog2E, queries);

  Softmax states[kMaxBlockRows / kLanes];
  for (int row = 0; row < task.rows; row += kLanes) {
    states[row / kLanes].reset(plan.masses[worker] + int64_t{row} * frames * 2, frames);
  }

  alignas(64) float logit_memory[kKeyTile * kPanel];
  const Matrix<float> logits{logit_memory, kPanel};
  for (const Span& span : {lead_of(segment), video_of(segment), text_of(segment)}) {
    const int stop = span.stop_for((task.first_row + task.rows - 1) / group);
    for (int start = span.start; start < stop; start += kKeyTile) {
      const int tile_keys = std::min(kKeyTile, stop - start);
      const auto tile = load_tile(k.from(start), tile_keys, dim, plan.tiles[worker]);
      RowsAhead next_k = tile_after(k, start, stop, dim);
      Run runs[kKeyTile];
      const int run_count = find_runs(params.frame_of_row + start, tile_keys, segment, runs);
      for (int row = 0; row < task.rows; row += kPanel) {
        const int rows = std::min(kPanel, task.rows - row), columns = round_up(rows, kLanes);
        const int keys = std::min(tile_keys, span.stop_for((task.first_row + row + rows - 1) / group) - start);
        if (keys <= 0) continue;
        const Corner corner{start, task.first_row + row};
        causal_logits(tile, panel_at(queries, row, dim), logits, keys, columns, dim, span, corner, group, next_k);
        for (int column = 0; column < columns; column += kLanes) {
          states[(row + column) / kLanes].add(logits.from(0, column), keys, runs, run_count);
        }
      }
    }
  }

  for (int first = 0; first < task.rows; first += kPanel) {
    for (int frame = 0; frame < frames; ++frame) {
      Vec total{};
      for (int row = first; row < std::min(task.rows, first + kPanel); row += kLanes) {
        const Softmax& state = states[row / kLanes];
        total += lane_numbers() < float(task.rows - row) ? state.mass(frame) / state.sum : Vec{};
      }
      plan.panel_scores[task.first_panel + first / kPanel][frame] = sum_lanes(total)[0];
    }
  }
}

}  // namespace

template <>
size_t workspace_bytes(const FrameScoresParams& params, int32_t workers) {
  Workspace workspace;
  Plan(params, workers, workspace);
  return workspace.bytes();
}

template <>
void run(const FrameScoresParams& params, const Launch& launch) {
  const Layout& layout = params.layout;
  Workspace workspace(launch.workspace);
  const Plan plan(params, launch.workers, workspace);

  std::vector<Task> tasks;
  std::vector<int64_t> panel_stops(layout.segments);
  int64_t panels = 0;
  double work = 0;
  for (int index = 0; index < layout.segments; panel_stops[index++] = panels) {
    const Segment& segment = layout.table[index];
    if (segment.frames_start == segment.frames_stop) continue;
    const int64_t first = int64_t{segment.query_start} * plan.group, rows = int64_t{segment.voters} * plan.group;
    for (int kv_head = 0; kv_head < params.shape.kv_heads; ++kv_head) {
      for (int64_t row = 0; row < rows; row += plan.block_rows) {
        tasks.push_back({index, kv_head, first + row, int(std::min<int64_t>(plan.block_rows, rows - row)), panels});
        panels += ceil_div(tasks.back().rows, kPanel);
        work += 1.0 * tasks.back().rows * (segment.video_stop - segment.video_start) * plan.dim;
      }
    }
  }
  parallel_for(tasks.size(), workers_for(work, launch.workers), [&](int64_t task, int worker) {
    [[maybe_unused]] const FlushDenormals flush;
    with_element(params.shape.dtype,
                 [&](auto element) { score_block<decltype(element)>(params, plan, tasks[task], worker); });
  });

  int64_t panel = 0;
  std::vector<double> sums;
  for (int index = 0; index < layout.segments; ++index) {
    const Segment& segment = layout.table[index];
    const int frames = segment.frames_stop - segment.frames_start;
    sums.assign(frames, 0);
    for (; panel < panel_stops[index]; ++panel) {
      for (int frame = 0; frame < frames; ++frame) sums[frame] += plan.panel_scores[panel][frame];
    }
    const double voices = double(params.shape.heads) * std::max(segment.voters, 1);
    float* scores = params.scores + int64_t{index} * plan.frames;
    for (int frame = 0; frame < plan.frames; ++frame)
      scores[frame] = frame < frames ? sums[frame] / voices : -kInfinity;
  }
}

}  // namespace divid::cpu::DIVID_ISA

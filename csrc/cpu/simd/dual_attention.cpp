// The forward pass. Each query's softmax is computed in parts: one for the lead and text, which both branches share,
// and some for the video and for the keyframes. A second step merges the parts of each branch and mixes the branches.
//
// How a query's keys are cut, and which kernel reads them, depend only on its own segment and on whether the call is a
// step of decoding. So its result is the same whatever shares the call, and on any number of threads.
#include <vector>

#include "cpu/isa.h"
#include "cpu/pages.h"
#include "cpu/simd/attend.h"
#include "cpu/threads.h"

namespace divid::cpu::DIVID_ISA {
namespace {

constexpr int kLeastSplitKeys = 256;
constexpr int kMaxSplits = 32;
constexpr int kSharedPart = 0;

// Branch 0 has the video to itself, and branch 1 the keyframes.
Span own_span(const Segment& segment, int branch) { return branch ? keys_of(segment) : video_of(segment); }

struct Task {
  Block block;
  int part, kv_head;  // A block of few rows has one task for all heads.
};

struct Plan {
  int group, dim, kv_heads;
  int64_t rows;    // Folded rows of one K/V head.
  bool decoding;   // Whether each segment has one query.
  bool few_rows;   // Whether a task takes all heads of one query.
  int block_rows;  // The most folded rows of a task.
  int splits;      // The most parts of a video or of a segment's keyframes.
  Part parts;      // [1 + 2 * splits, kv_heads, rows]
  Matrix<float> scratch;

  Plan(const DualAttentionInputs& in, int workers, Workspace& workspace)
      : group(in.shape.heads / in.shape.kv_heads),
        dim(in.shape.head_dim),
        kv_heads(in.shape.kv_heads),
        rows(int64_t{in.layout.total_queries} * group),
        decoding(in.layout.max_queries == 1),
        few_rows(decoding && group <= kFewRows) {
    const int64_t blocks = workers > 1 ? ceil_div(4 * workers, kv_heads) : 1;
    block_rows = std::min<int64_t>(kMaxBlockRows, round_up(ceil_div(rows, blocks), kPanel));
    const int64_t longest = std::max(in.layout.max_video, in.layout.max_keys);
    splits = std::min<int64_t>(ceil_div(longest, kLeastSplitKeys), decoding ? kMaxSplits : 1);
    const int count = 1 + 2 * splits;
    parts = {workspace.take(count, kv_heads, rows),
             workspace.take(count, kv_heads, rows),
             {workspace.take(count, kv_heads, rows, dim), dim},
             rows};
    scratch =
        per_worker(workspace, workers, few_rows ? few_rows_scratch(kv_heads, dim) : many_rows_scratch(block_rows, dim));
  }

  // A step of decoding has too few queries to share among the workers, so its keys are split.
  int split_keys(const Span& span) const {
    return round_up(std::max<int64_t>(1, ceil_div(span.stop - span.start, decoding ? kMaxSplits : 1)), kLeastSplitKeys);
  }
  int own_part(int branch, int split) const { return 1 + branch * splits + split; }
  Part part(int index) const { return parts.from(int64_t{index} * kv_heads, 0); }
};

// The long tasks come first, so that the short ones even out the workers' loads.
std::vector<Task> list_tasks(const DualAttentionInputs& in, const Plan& plan) {
  const Layout& layout = in.layout;
  std::vector<Task> tasks;
  const auto add = [&](const Segment& first, const Segment& last, int part, bool on_keyframes, Span span, Span second) {
    const int64_t start = int64_t{first.query_start} * plan.group;
    const int64_t stop = int64_t{last.query_start + last.queries} * plan.group;
    const int64_t even_rows = round_up(ceil_div(stop - start, ceil_div(stop - start, plan.block_rows)), kPanel);
    const int64_t block_rows = plan.few_rows ? plan.group : even_rows;
    for (int64_t row = start + (stop - start - 1) / block_rows * block_rows; row >= start; row -= block_rows) {
      const int rows = std::min(block_rows, stop - row);
      const Block block{row, rows, on_keyframes ? &in.key_k : &in.k, on_keyframes ? &in.key_v : &in.v, {span, second}};
      for (int kv_head = 0; kv_head < (plan.few_rows ? 1 : plan.kv_heads); ++kv_head)
        tasks.push_back({block, part, kv_head});
    }
  };

  const Segment* const end = layout.table + layout.segments;
  for (int branch = 0; branch < 2; ++branch) {
    for (const Segment *first = layout.table, *next; first < end; first = next) {
      // Neighbours with the same span read it together, or each straight after the other.
      const Span span = own_span(*first, branch);
      next = std::find_if(first, end, [&](const Segment& other) {
        return own_span(other, branch).start != span.start || own_span(other, branch).stop != span.stop;
      });
      const int64_t step = plan.split_keys(span);
      for (int64_t start = span.start, split = 0; start < span.stop; start += step, ++split) {
        const Span keys{int(start), int(std::min<int64_t>(start + step, span.stop))};
        add(*first, next[-1], plan.own_part(branch, split), branch == 1, keys, {0, 0});
      }
    }
  }
  for (const Segment* segment = layout.table; segment < end; ++segment) {
    add(*segment, *segment, kSharedPart, false, lead_of(*segment), text_of(*segment));
  }
  return tasks;
}

// Writes one row of a branch's normalised output, and returns its log-sum-exp in base 2.
float merge_branch(const Plan& plan, int branch, int splits, int kv_head, int64_t row, float* out) {
  Part parts[1 + kMaxSplits];
  float weights[1 + kMaxSplits], largest = kNoLogit, sum = 0;
  for (int i = 0; i <= splits; ++i) {
    parts[i] = plan.part(i ? plan.own_part(branch, i - 1) : kSharedPart).from(kv_head, row);
    largest = std::max(largest, *parts[i].largest);
  }
  for (int i = 0; i <= splits; ++i) {
    weights[i] = exp2(splat(*parts[i].largest - largest))[0];
    sum += weights[i] * *parts[i].sum;
  }
  const float inverse = 1 / sum;
  for (int d = 0; d < plan.dim; d += kLanes) {
    Vec total{};
    for (int i = 0; i <= splits; ++i) total += load(parts[i].out.data + d) * weights[i];
    store(out + d, total * inverse);
  }
  return largest + std::log2(sum);
}

template <class T>
void mix_branches(const DualAttentionParams& params, const Plan& plan, int first_query, int stop_query) {
  const Layout& layout = params.in.layout;
  const int64_t heads = params.in.shape.heads, dim = plan.dim;
  const Segment* segment = std::partition_point(layout.table, layout.table + layout.segments, [&](const Segment& s) {
    return s.query_start + s.queries <= first_query;
  });
  for (int64_t query = first_query; query < stop_query; ++query) {
    if (query == segment->query_start + segment->queries) ++segment;
    const Gates gates(params.in.router_logits, query);
    int splits[2];
    for (int branch = 0; branch < 2; ++branch) {
      const Span span = own_span(*segment, branch);
      splits[branch] = ceil_div(span.stop - span.start, plan.split_keys(span));
    }
    for (int head = 0; head < heads; ++head) {
      alignas(64) float unsaved[2][kMaxHeadDim];
      float* outs[2];
      for (int branch = 0; branch < 2; ++branch) {
        const int64_t saved = (int64_t{branch} * layout.total_queries + query) * heads + head;
        outs[branch] = params.branch_out ? params.branch_out + saved * dim : unsaved[branch];
        const int64_t row = query * plan.group + head % plan.group;
        const float lse = merge_branch(plan, branch, splits[branch], head / plan.group, row, outs[branch]);
        if (params.branch_lse) params.branch_lse[saved] = lse;
      }
      T* out = static_cast<T*>(params.out) + (query * heads + head) * dim;
      for (int d = 0; d < dim; d += kLanes)
        store(out + d, load(outs[0] + d) * gates.of[0] + load(outs[1] + d) * gates.of[1]);
    }
  }
}

}  // namespace

template <>
size_t workspace_bytes(const DualAttentionParams& params, int32_t workers) {
  Workspace workspace;
  Plan(params.in, workers, workspace);
  return workspace.bytes();
}

template <>
void run(const DualAttentionParams& params, const Launch& launch) {
  const DualAttentionInputs& in = params.in;
  Workspace workspace(launch.workspace);
  const Plan plan(in, launch.workers, workspace);
  const std::vector<Task> tasks = list_tasks(in, plan);
  const int64_t elements = plan.rows * plan.kv_heads * plan.dim;
  prefer_huge_pages(launch.workspace, workspace.bytes());
  prefer_huge_pages(params.out, elements * element_bytes(in.shape.dtype));
  if (params.branch_out) prefer_huge_pages(params.branch_out, 2 * elements * sizeof(float));

  const double keys = 1.0 * in.layout.max_lead + in.layout.max_video + in.layout.max_text + in.layout.max_keys;

  parallel_for(tasks.size(), workers_for(2 * elements * keys, launch.workers), [&](int64_t index, int worker) {
    [[maybe_unused]] const FlushDenormals flush;
    const Task& task = tasks[index];
    if (plan.few_rows) return attend_few_rows(in, task.block, plan.part(task.part), plan.scratch[worker]);
    attend_many_rows(in, task.block, task.kv_head, plan.part(task.part), plan.scratch[worker]);
  });

  constexpr int kQueries = 16;
  const int queries = in.layout.total_queries;
  parallel_for(ceil_div(queries, kQueries), workers_for(16 * elements, launch.workers), [&](int64_t task, int) {
    [[maybe_unused]] const FlushDenormals flush;
    const int first = task * kQueries, stop = std::min(queries, first + kQueries);
    with_element(in.shape.dtype, [&](auto element) { mix_branches<decltype(element)>(params, plan, first, stop); });
  });
}

}  // namespace divid::cpu::DIVID_ISA

// Arithmetic bounds a prompt. Queries lie across the lanes, and each tile of K and V is widened once for all panels.
#include "cpu/simd/attend.h"

namespace divid::cpu::DIVID_ISA {
namespace {

template <class T>
void attend(const DualAttentionInputs& in, const Block& block, int kv_head, const Part& part, float* scratch) {
  const int dim = in.shape.head_dim, group = in.shape.heads / in.shape.kv_heads;
  const int panel_floats = round_up(block.rows, kPanel) * dim;
  const auto k = head_of<T>(*block.k, kv_head), v = head_of<T>(*block.v, kv_head);
  float *queries = scratch, *outs = queries + panel_floats;
  float *k_buffer = outs + panel_floats, *v_buffer = k_buffer + kKeyTile * padded(dim);
  alignas(64) float largest[kMaxBlockRows], sums[kMaxBlockRows], weight_memory[kKeyTile * kPanel];
  const Matrix<float> weights{weight_memory, kPanel};
  pack_panels(Folded<const T>{in.q, group, kv_head}, block.first_row, block.rows, dim, in.shape.scale * kLog2E,
              queries);
  std::fill_n(outs, panel_floats, 0);
  std::fill_n(largest, round_up(block.rows, kLanes), kNoLogit);
  std::fill_n(sums, round_up(block.rows, kLanes), 0);

  for (const Span& span : block.spans) {
    const int stop = span.stop_for((block.first_row + block.rows - 1) / group);
    for (int start = span.start; start < stop; start += kKeyTile) {
      const int tile_keys = std::min(kKeyTile, stop - start);
      const auto k_tile = load_tile(k.from(start), tile_keys, dim, k_buffer);
      const auto v_tile = load_tile(v.from(start), tile_keys, dim, v_buffer);
      RowsAhead next_k = tile_after(k, start, stop, dim), next_v = tile_after(v, start, stop, dim);
      for (int row = 0; row < block.rows; row += kPanel) {
        const int rows = std::min(kPanel, block.rows - row), columns = round_up(rows, kLanes);
        const int keys = std::min(tile_keys, span.stop_for((block.first_row + row + rows - 1) / group) - start);
        if (keys <= 0) continue;
        const Corner corner{start, block.first_row + row};
        causal_logits(k_tile, panel_at(queries, row, dim), weights, keys, columns, dim, span, corner, group, next_k);
        const auto out = panel_at(outs, row, dim);
        for (int column = 0; column < columns; column += kLanes) {
          const Vec before = load(largest + row + column), now = column_max(weights.from(0, column), keys, before);
          const Vec shrink = exp2(before - now), added = exponentiate(weights.from(0, column), keys, now);
          store(largest + row + column, now);
          store(sums + row + column, load(sums + row + column) * shrink + added);
          if (max_lanes(now - before)[0] == 0) continue;
          for (int d = 0; d < dim; ++d) store(out[d] + column, load(out[d] + column) * shrink);
        }
        multiply(transposed(v_tile), weights, out, dim, columns, keys, Write::kAdd, next_v);
      }
    }
  }
  const Part target = part.from(kv_head, block.first_row);
  std::copy_n(largest, block.rows, target.largest);
  std::copy_n(sums, block.rows, target.sum);
  unpack_panels(outs, block.rows, dim, 1, target.out, 0);
}

}  // namespace

void attend_many_rows(const DualAttentionInputs& in, const Block& block, int kv_head, const Part& part,
                      float* scratch) {
  with_element(in.shape.dtype, [&](auto element) { attend<decltype(element)>(in, block, kv_head, part, scratch); });
}

}  // namespace divid::cpu::DIVID_ISA

// Which rows of the tensors a segment reads, and which keys each query sees.
#pragma once

#include "../params.h"
#include "tile.cuh"

namespace divid::gpu {

// The long ones come first, because blocks start in this order. Only kKeys lies in key_k and key_v.
enum Region { kVideo, kKeys, kText, kLead, kRegions };

DIVID_DEVICE Range rows_of(const Segment& s, Region region) {
  if (region == kVideo) return {s.video_start, s.video_stop};
  if (region == kKeys) return {s.keys_start, s.keys_stop};
  if (region == kText) return {s.text_start, s.text_stop};
  return {s.lead_start, s.lead_stop};
}

// One head of k, v, key_k or key_v.
template <class T>
struct KeyHead {
  const T* data;
  int64_t stride;

  DIVID_DEVICE KeyHead(const Heads& tensor, int head)
      : data(static_cast<const T*>(tensor.data) + head * tensor.head_stride), stride(tensor.row_stride) {}

  // For Tile::start_copy: the rows from `first` on, as far as `stop`.
  DIVID_DEVICE auto rows(int first, int stop) const {
    return [origin = data + first * stride, step = stride, count = stop - first](int row) {
      return RowSource<T>{origin + row * step, row < count};
    };
  }

  // The same for the rows that have their bit set.
  DIVID_DEVICE auto chosen_rows(int first, uint64_t bits) const {
    return [origin = data + first * stride, step = stride, bits](int row) {
      return RowSource<T>{origin + row * step, (bits >> row & 1) != 0};
    };
  }
};

// One head of the keys and values of a region.
template <class T>
struct KeyValueHeads {
  KeyHead<T> k, v;

  DIVID_DEVICE KeyValueHeads(const DualAttentionInputs& in, bool keyframes, int head)
      : k(keyframes ? KeyHead<T>(in.key_k, head) : KeyHead<T>(in.k, head)),
        v(keyframes ? KeyHead<T>(in.key_v, head) : KeyHead<T>(in.v, head)) {}
};

template <class T, int kDim>
struct KeyValueTiles {
  Tile<T, kTileRows, kDim> k, v;

  DIVID_DEVICE void start_copy(const KeyValueHeads<T>& heads, int first, int stop) {
    k.start_copy(heads.k.rows(first, stop));
    v.start_copy(heads.v.rows(first, stop));
  }
};

// A segment's queries for all the heads that share one head of K and V, folded into one axis so that they share each
// tile of keys: row r is query r / group, and head r % group of the group.
struct FoldedQueries {
  int rows, first_query, first_head;
  int first_position;  // the first query's own row of k
  unsigned group;

  // `queries` counts from the segment's first: all of them, or the voters.
  DIVID_DEVICE FoldedQueries(const Segment& segment, int queries, int group_size, int kv_head)
      : rows(queries * group_size),
        first_query(segment.query_start),
        first_head(kv_head * group_size),
        first_position(segment.text_stop - segment.queries),
        group(group_size) {}

  DIVID_DEVICE int query(unsigned row) const { return first_query + row / group; }
  DIVID_DEVICE int head(unsigned row) const { return first_head + row % group; }
  // The row's index in a contiguous tensor [queries, heads].
  DIVID_DEVICE int64_t flat_index(int row, int heads) const { return int64_t{query(row)} * heads + head(row); }

  // A row sees the text before this row of k.
  DIVID_DEVICE int horizon(int row) const { return first_position + 1 + unsigned(lesser(row, rows - 1)) / group; }

  // The first row that sees `key`, a row of the text. All later rows see it too.
  DIVID_DEVICE int first_to_see_text(int key) const { return greater(key - first_position, 0) * group; }

  // For Tile::start_copy: the rows from `first` on of q, or of a tensor like it.
  template <class T>
  DIVID_DEVICE auto source(const Heads& tensor, int first) const {
    return [this, &tensor, first](int row) {
      const int64_t offset = query(first + row) * tensor.row_stride + head(first + row) * tensor.head_stride;
      return RowSource<T>{static_cast<const T*>(tensor.data) + offset, first + row < rows};
    };
  }
};

}  // namespace divid::gpu

// select_keyframes, backward. A block owns one slice of one frame, and adds up in float, in order, the gradients of
// the keyframes that are copies of it.
#include "slices.cuh"
#include "warp.cuh"

namespace divid::gpu {
namespace {

struct Arguments {
  SelectKeyframesBackwardParams params;
  int selected;
  Slices slices;  // A word is kWidth elements.
};

template <class T, int kWidth>
DIVID_KERNEL sum_keyframe_gradients(const Arguments args) {
  const SelectKeyframesBackwardParams& params = args.params;
  BlockCoordinates block;
  const int slice = block.take(args.slices.count), frame = block.rest();
  const auto is_copy = [&](int keyframe) { return load_global(params.indices + keyframe) == frame; };
  Range copies = Range::nothing();
#pragma unroll 4
  for (int keyframe = lane_index(); keyframe < args.selected; keyframe += kLanes) {
    if (is_copy(keyframe)) copies = copies.hull({keyframe, keyframe + 1});
  }
  copies = hull_lanes(copies);

  T* target = static_cast<T*>(params.features_grad) + frame * params.frame_elements;
  const int64_t stop = args.slices.stop(slice);
  // Every thread takes every step, for the search needs whole warps.
  for (int64_t step = args.slices.start(slice); step < stop; step += kBatch * kThreads) {
    const int64_t first = step + thread_index();
    float sums[kBatch][kWidth] = {};
    for_each_match(copies, is_copy, [&](int keyframe) {
      const T* source = static_cast<const T*>(params.keyframes_grad) + keyframe * params.frame_elements;
      Vector<T, kWidth> words[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kThreads < stop) words[i] = load_vector<kWidth>(source + (first + i * kThreads) * kWidth);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int c = 0; c < kWidth; ++c) sums[i][c] += to_float(words[i].at[c]);
      }
    });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads < stop) store_rounded(target + (first + i * kThreads) * kWidth, sums[i]);
    }
  }
}

template <class T, int kWidth>
void sum_by_words(const SelectKeyframesBackwardParams& params, const Launch& launch) {
  const Slices slices(params.frames, params.frame_elements / kWidth, launch.workers);
  const Arguments args{params, checked_index("the number of keyframes", params.selected), slices};
  const int64_t blocks = product({params.frames, slices.count});
  start("sum_keyframe_gradients", sum_keyframe_gradients<T, kWidth>, blocks, 0, launch, args);
}

template <class T>
void sum_gradients(const SelectKeyframesBackwardParams& params, const Launch& launch) {
  const int64_t bytes = params.frame_elements * sizeof(T);
  if (holds_whole_chunks(params.keyframes_grad, params.features_grad, bytes, bytes)) {
    sum_by_words<T, sizeof(Chunk) / sizeof(T)>(params, launch);
  } else {
    sum_by_words<T, 1>(params, launch);
  }
}

}  // namespace
}  // namespace divid::gpu

template <>
size_t divid::workspace_bytes<divid::Cuda>(const SelectKeyframesBackwardParams&, int32_t) {
  return 0;
}

template <>
void divid::run<divid::Cuda>(const SelectKeyframesBackwardParams& params, const Launch& launch) {
  switch (params.dtype) {
    case DType::kFloat32:
      return gpu::sum_gradients<float>(params, launch);
    case DType::kBFloat16:
      return gpu::sum_gradients<gpu::BFloat16>(params, launch);
    case DType::kFloat16:
      return gpu::sum_gradients<gpu::Float16>(params, launch);
  }
}

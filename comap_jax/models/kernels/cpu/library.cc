// The kernels, as handlers of XLA's foreign function interface.
#include <sys/mman.h>

#include "paged.h"
#include "stack.h"
#include "tree.h"

// Memory that is new costs a fault for each page, and XLA's is new at every call.
inline float* in_huge_pages(float* data, Index count) {
#ifdef MADV_HUGEPAGE
  const uintptr_t start = reinterpret_cast<uintptr_t>(data) & ~uintptr_t{0xFFFF};
  if (data && count > 1 << 22) madvise(reinterpret_cast<void*>(start), count * sizeof(float), MADV_HUGEPAGE);
#endif
  return data;
}

struct Room : std::unique_ptr<float, decltype(&std::free)> {
  explicit Room(Index count)
      : unique_ptr(in_huge_pages(static_cast<float*>(std::aligned_alloc(64, (count / 16 + 1) * 64)), count),
                   std::free) {}
};

inline ffi::Error out_of_memory() { return {ffi::ErrorCode::kResourceExhausted, "Out of memory in the CPU's kernel."}; }

inline void forward_in_trees(const Stack& stack, const int32_t* ends, Index layer, const float* x, float* y, Record it,
                             bool keeps) {
  stack.forward(layer, x, y, it, keeps,
                [&] { attend_in_trees(stack.shape, ends, stack.needed(layer), it, it.log_totals); });
}

// `states` is for each layer's input after the first, and `records` for each layer's record. Either may be empty.
inline ffi::Error tree_forward(ffi::ThreadPool pool, ffi::RemainingArgs arguments, Result output, Result states,
                               Result records, float epsilon, double dropout) {
  Arguments given{arguments};
  const Stack stack(given, epsilon, dropout);
  const int32_t* ends = given.next<Integers>().typed_data();
  const bool keeps = records->element_count();
  if (keeps && Index(records->element_count()) != stack.layers * stack.record_size)
    return ffi::Error::InvalidArgument("The layers' records have another size than the kernel needs.");
  const Room room(keeps ? 0 : stack.attention_size);
  if (!room) return out_of_memory();
  for (Result it : {states, records}) in_huge_pages(it->typed_data(), it->element_count());
  const Team team(pool, stack.multiplications);
  const float* x = stack.input.typed_data();
  for (Index layer = 0; layer < stack.layers; ++layer) {
    const bool is_kept = states->element_count() && layer + 1 < stack.layers;
    float* y = is_kept ? states->typed_data() + layer * stack.state_size : output->typed_data();
    const Record it = stack.record(keeps ? records->typed_data() + layer * stack.record_size : room.get());
    forward_in_trees(stack, ends, layer, std::exchange(x, y), y, it, keeps);
  }
  return ffi::Error::Success();
}

// Without records, it computes each again. The results are the gradients of the input and of each weight, if not empty.
inline ffi::Error tree_backward(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                                float epsilon, double dropout) {
  Arguments given{arguments};
  const Stack stack(given, epsilon, dropout);
  const int32_t* ends = given.next<Integers>().typed_data();
  const Floats states = given.next(), records = given.next(), d_output = given.next();
  float* gradient = (*results.get<Floats>(0))->typed_data();
  std::vector<Floats> d_weights;
  for (size_t i = 1; i < results.size(); ++i) d_weights.push_back(**results.get<Floats>(i));

  const Heads shape = stack.shape;
  const Index queries = shape.tokens() * shape.query_width(),
              keys = tree_parts(shape) * shape.tokens() * shape.key_width();
  const bool were_kept = records.element_count();
  const Room room(were_kept ? 0 : stack.record_size), sums(stack.sums_size(d_weights)), heads(2 * (queries + keys));
  if (!room || !sums || !heads) return out_of_memory();
  const Attention d{heads.get(), heads.get() + queries, heads.get() + queries + keys, heads.get() + queries + 2 * keys};
  const Team team(pool, stack.multiplications);
  std::copy_n(d_output.typed_data(), stack.state_size, gradient);
  stack.clear_all_but(stack.needed(stack.layers - 1), gradient, stack.width);
  for (Index layer = stack.layers - 1; layer >= 0; --layer) {
    const float* x = layer ? states.typed_data() + (layer - 1) * stack.state_size : stack.input.typed_data();
    const Record it = stack.record(were_kept ? records.typed_data() + layer * stack.record_size : room.get());
    if (!were_kept) forward_in_trees(stack, ends, layer, x, nullptr, it, true);
    stack.backward(layer, x, it, gradient, d, d_weights.data(), sums.get(),
                   [&] { attend_in_trees_backward(shape, ends, stack.needed(layer), it, it.log_totals, d); });
  }
  return ffi::Error::Success();
}

// A cache, as the memory was found. Only what has been written is ever used, and the rest is never touched.
inline ffi::Error unwritten(ffi::ThreadPool, Result keys, Result values) {
  for (Result it : {keys, values}) in_huge_pages(it->typed_data(), it->element_count());
  return ffi::Error::Success();
}

// `keys` and `values` are the cache's own memory.
inline ffi::Error paged_forward(ffi::ThreadPool pool, ffi::RemainingArgs arguments, Result output, Result keys,
                                Result values, float epsilon, double dropout) {
  Arguments given{arguments};
  const Stack stack(given, epsilon, dropout);
  const Integers listed = given.next<Integers>(), positions = given.next<Integers>();
  const Record it = stack.record(scratch<Record>(stack.attention_size));
  const Team team(pool, stack.multiplications / 4 + paged_multiplications(stack.shape, positions.typed_data()));
  for (Index layer = 0, each = keys->element_count() / stack.layers; layer < stack.layers; ++layer) {
    const Pages pages{keys->typed_data() + layer * each,
                      values->typed_data() + layer * each,
                      keys->dimensions().back(),
                      listed.dimensions()[1],
                      listed.typed_data(),
                      positions.typed_data()};
    stack.forward(layer, (layer ? *output : stack.input).typed_data(), output->typed_data(), it, false, [&] {
      write_to_pages(stack.shape, pages, it);
      if (!stack.needed_rows(layer).empty()) attend_to_pages(stack.shape, pages, it);
    });
  }
  return ffi::Error::Success();
}

#define RESULT Ret<Floats>()
#define SETTINGS Attr<float>("epsilon").Attr<double>("dropout")
#define HANDLER(name, signature) \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(comap_##name, name, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().signature)

HANDLER(product, Arg<Floats>().Arg<Floats>().RESULT.Attr<bool>("transposed"));
HANDLER(tree_forward, RemainingArgs().RESULT.RESULT.RESULT.SETTINGS);
HANDLER(tree_backward, RemainingArgs().RemainingRets().SETTINGS);
HANDLER(unwritten, RESULT.RESULT);
HANDLER(paged_forward, RemainingArgs().RESULT.RESULT.RESULT.SETTINGS);

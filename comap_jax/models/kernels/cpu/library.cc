// The kernels, as handlers of XLA's foreign function interface.
#include "stack.h"

#define RESULT Ret<Floats>()
#define SETTINGS Attr<float>("epsilon").Attr<double>("dropout")
#define HANDLER(name, signature) \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(comap_##name, name, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().signature)

HANDLER(product, Arg<Floats>().Arg<Floats>().RESULT.Attr<bool>("transposed"));
HANDLER(tree_forward, RemainingArgs().RESULT.RESULT.RESULT.SETTINGS);
HANDLER(tree_backward, RemainingArgs().RemainingRets().SETTINGS);
HANDLER(unwritten, RESULT.RESULT);
HANDLER(paged_forward, RemainingArgs().RESULT.RESULT.RESULT.SETTINGS);

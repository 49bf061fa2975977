// The kernels, as handlers of XLA's foreign function interface.
#include "paged.h"
#include "product.h"
#include "tree.h"

#define THREADS Ctx<ffi::ThreadPool>()
#define FLOATS Arg<Floats>()
#define INTEGERS Arg<Integers>()
#define RESULT Ret<Floats>()
#define HANDLER(name, signature) XLA_FFI_DEFINE_HANDLER_SYMBOL(comap_##name, name, ffi::Ffi::Bind().signature)

HANDLER(product, THREADS.FLOATS.FLOATS.RESULT.Attr<bool>("transpose_left").Attr<bool>("transpose_right"));
HANDLER(paged_write, FLOATS.FLOATS.INTEGERS.INTEGERS.INTEGERS.FLOATS.FLOATS.RESULT.RESULT);
HANDLER(paged_attend, THREADS.FLOATS.FLOATS.INTEGERS.INTEGERS.INTEGERS.FLOATS.RESULT);
HANDLER(tree_forward, THREADS.FLOATS.FLOATS.FLOATS.INTEGERS.RESULT.RESULT);
HANDLER(tree_backward, THREADS.FLOATS.FLOATS.FLOATS.INTEGERS.FLOATS.FLOATS.FLOATS.RESULT.RESULT.RESULT);

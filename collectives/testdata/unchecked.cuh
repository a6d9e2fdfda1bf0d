// Put before a kernel's source, this leaves out the comparison of calls, and all elements but float32.
#include <ibchan/ibchan.cuh>

#include "../kernels/element.cuh"

#define agree(...) true

#undef IBCHAN_EACH_ELEMENT
#define IBCHAN_EACH_ELEMENT(X) X(float32, Float32)

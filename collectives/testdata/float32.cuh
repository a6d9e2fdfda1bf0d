#include "../kernels/element.cuh"

#undef IBCHAN_EACH_ELEMENT
#define IBCHAN_EACH_ELEMENT(X) X(float32, Float32)

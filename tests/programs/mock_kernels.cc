/* The tests' kernels, as a module that mock_cuda.cc can load. */
#include "mock_device.h"

#include "gpu_kernels.cu"

// Stand-ins for the CUDA driver, its runtime, cuBLAS and NCCL, in one library.
// Kernels compute nothing, but take time on the simulated GPU of device.h.
#define _GNU_SOURCE
#include "blas.h"
#include "driver.h"
#include "graphs.h"
#include "nccl.h"
#include "runtime.h"

// cuBLAS. A product takes as long as its operations would at 40 TFLOPS. A handle holds its stream.
#pragma once
#include "runtime.h"

enum { FLOPS_PER_NS = 40000 };
typedef void *_; // an argument of no interest
struct layout { int64_t rows, columns; };

static int multiply(struct stream *stream, int64_t products) {
    return launch_kernel(stream, KERNEL_NS + 2 * products / FLOPS_PER_NS);
}

GIVES(cublasCreate_v2, (struct stream ***out), *out = calloc(1, sizeof(**out)))
GIVES(cublasSetStream_v2, (struct stream **handle, struct stream *stream), *handle = stream)

API int cublasSgemm_v2(struct stream **handle, int a, int b, int m, int n, int k) {
    return multiply(*handle, 1LL * m * n * k);
}
API typeof(cublasSgemm_v2) cublasGemmEx __attribute__((alias("cublasSgemm_v2")));

API int cublasSgemmStridedBatched(struct stream **handle, int a, int b, int m, int n, int k, _ alpha,
                                  _ A, int lda, long sa, _ B, int ldb, long sb, _ beta, _ C, int ldc,
                                  long sc, int batches) {
    return multiply(*handle, 1LL * m * n * k * batches);
}

API int cublasGemmStridedBatchedEx(struct stream **handle, int a, int b, int m, int n, int k,
                                   _ alpha, _ A, int ta, int lda, long sa, _ B, int tb, int ldb,
                                   long sb, _ beta, _ C, int tc, int ldc, long sc, int batches) {
    return multiply(*handle, 1LL * m * n * k * batches);
}

GIVES(cublasLtMatrixLayoutCreate, (struct layout **out, int type, int64_t rows, int64_t columns),
      *out = malloc(sizeof(**out)), **out = (struct layout){rows, columns})
GIVES(cublasLtMatrixLayoutDestroy, (struct layout *layout), free(layout))
GIVES(cublasLtMatmulAlgoGetHeuristic,
      (_ handle, _ operation, _ A, _ B, _ C, _ D, _ wishes, int most, _ out, int *found), *found = 1)

API int cublasLtMatmul(_ handle, _ operation, _ alpha, _ A, struct layout *a, _ B, _ b, _ beta, _ C,
                       _ c, _ D, struct layout *d, _ method, _ space, size_t space_bytes,
                       struct stream *stream) {
    return multiply(stream, a->rows * a->columns * d->columns);
}

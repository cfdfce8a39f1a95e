/* cuBLAS and cuBLASLt. A matrix product is one launch, which runs at the card's peak. */
#include <cublasLt.h>
#include <cublas_v2.h>
#include <string.h>

#include "simulator.h"

struct cublasContext {
    cudaStream_t stream;
    cublasMath_t math;
    cublasPointerMode_t pointer_mode;
};

typedef struct {
    cudaDataType type;
    double rows, columns;
    int batches;
} Matrix;

/* All the products that were asked for. The tests check the counter's rules against it. */
double hwbench_products;

static cublasStatus_t multiply(cudaStream_t stream, cudaDataType type, bool tf32, double products)
{
    hwbench_products += products;
    const Card *card = card_of(stream);
    if (!card)
        return CUBLAS_STATUS_EXECUTION_FAILED;
    double flops = card->half_flops;
    if (type == CUDA_R_32F || type == CUDA_R_64F) {
        const char *override = getenv("NVIDIA_TF32_OVERRIDE");
        tf32 = tf32 && type == CUDA_R_32F && !(override && strcmp(override, "0") == 0);
        flops = tf32 ? card->tf32_flops : card->fp32_flops;
    }
    cudaError_t error = enqueue(stream, "gemm", 2 * products / flops);
    return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

static cublasStatus_t gemm(cublasHandle_t handle, cudaDataType type, double products)
{
    return multiply(handle->stream, type, handle->math & CUBLAS_TF32_TENSOR_OP_MATH, products);
}

/* Handles */

cublasStatus_t cublasCreate(cublasHandle_t *handle)
{
    *handle = calloc(1, sizeof **handle);
    return card_of(NULL) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}

#define SETTER(function, type, field) \
    cublasStatus_t function(cublasHandle_t handle, type value) \
    { \
        handle->field = value; \
        return CUBLAS_STATUS_SUCCESS; \
    }
#define GETTER(function, type, field) \
    cublasStatus_t function(cublasHandle_t handle, type *value) \
    { \
        *value = handle->field; \
        return CUBLAS_STATUS_SUCCESS; \
    }

SETTER(cublasSetStream, cudaStream_t, stream)
SETTER(cublasSetMathMode, cublasMath_t, math)
GETTER(cublasGetMathMode, cublasMath_t, math)
SETTER(cublasSetPointerMode, cublasPointerMode_t, pointer_mode)
GETTER(cublasGetPointerMode, cublasPointerMode_t, pointer_mode)

/* Products in fp32 and fp64 */

#define PRODUCTS(letter, real, type) \
    cublasStatus_t cublas##letter##gemm_v2( \
        cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, \
        int k, const real *alpha, const real *a, int lda, const real *b, int ldb, \
        const real *beta, real *c, int ldc) \
    { \
        return gemm(handle, type, (double)m * n * k); \
    } \
    cublasStatus_t cublas##letter##gemmStridedBatched( \
        cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, \
        int k, const real *alpha, const real *a, int lda, long long stride_a, const real *b, \
        int ldb, long long stride_b, const real *beta, real *c, int ldc, long long stride_c, \
        int batches) \
    { \
        return gemm(handle, type, (double)m * n * k * batches); \
    } \
    cublasStatus_t cublas##letter##gemv_v2( \
        cublasHandle_t handle, cublasOperation_t op, int m, int n, const real *alpha, \
        const real *a, int lda, const real *x, int step_x, const real *beta, real *y, int step_y) \
    { \
        return gemm(handle, type, (double)m * n); \
    } \
    cublasStatus_t cublas##letter##dot_v2(cublasHandle_t handle, int n, const real *x, int step_x, \
                                          const real *y, int step_y, real *result) \
    { \
        return gemm(handle, type, n); \
    }

PRODUCTS(S, float, CUDA_R_32F)
PRODUCTS(D, double, CUDA_R_64F)

/* Products in any type */

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                            int m, int n, int k, const void *alpha, const void *a,
                            cudaDataType type_a, int lda, const void *b, cudaDataType type_b,
                            int ldb, const void *beta, void *c, cudaDataType type_c, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm)
{
    return gemm(handle, type_a, (double)m * n * k);
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
    const void *alpha, const void *a, cudaDataType type_a, int lda, long long stride_a,
    const void *b, cudaDataType type_b, int ldb, long long stride_b, const void *beta, void *c,
    cudaDataType type_c, int ldc, long long stride_c, int batches, cublasComputeType_t compute,
    cublasGemmAlgo_t algorithm)
{
    return gemm(handle, type_a, (double)m * n * k * batches);
}

cublasStatus_t cublasDotEx(cublasHandle_t handle, int n, const void *x, cudaDataType type_x,
                           int step_x, const void *y, cudaDataType type_y, int step_y, void *result,
                           cudaDataType result_type, cudaDataType compute)
{
    return gemm(handle, type_x, n);
}

/* cuBLASLt. A layout is a Matrix, and a product's description is its compute type. */

size_t cublasLtGetVersion(void) { return CUBLAS_VERSION; }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading)
{
    Matrix *matrix = malloc(sizeof *matrix);
    *matrix = (Matrix){type, rows, columns, 1};
    *layout = (cublasLtMatrixLayout_t)matrix;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void *value, size_t size)
{
    if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
        ((Matrix *)layout)->batches = *(const int *)value;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout)
{
    free(layout);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *description,
                                        cublasComputeType_t compute, cudaDataType scale_type)
{
    *description = (cublasLtMatmulDesc_t)(uintptr_t)compute;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t preference, int wanted, cublasLtMatmulHeuristicResult_t results[],
    int *found)
{
    results[0] = (cublasLtMatmulHeuristicResult_t){.state = CUBLAS_STATUS_SUCCESS};
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                              const void *alpha, const void *a, cublasLtMatrixLayout_t layout_a,
                              const void *b, cublasLtMatrixLayout_t layout_b, const void *beta,
                              const void *c, cublasLtMatrixLayout_t layout_c, void *d,
                              cublasLtMatrixLayout_t layout_d,
                              const cublasLtMatmulAlgo_t *algorithm, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream)
{
    const Matrix *left = (Matrix *)layout_a, *result = (Matrix *)layout_d;
    bool tf32 = (uintptr_t)description == CUBLAS_COMPUTE_32F_FAST_TF32;
    return multiply(stream, left->type, tf32,
                    left->rows * left->columns * result->columns * result->batches);
}

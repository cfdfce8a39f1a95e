/* cuDNN: its graph API, which runs convolutions and attention, and batch normalization.
 *
 * Every graph has one engine, which needs no workspace. Running it is one launch, which takes the
 * time to read or write each of its tensors once.
 */
#include <string.h>

#include "cudnn_descriptors.h"

#define BYTES_PER_ELEMENT 4

typedef struct Attribute {
    cudnnBackendAttributeName_t name;
    int64_t count;
    struct Attribute *next;
    char values[];
} Attribute;

typedef struct {
    double elements; /* Of all the tensors that the descriptor refers to. */
    Attribute *attributes;
} Descriptor;

cudnnStatus_t run_cudnn(cudnnHandle_t handle, const char *name, double elements)
{
    cudaError_t error = enqueue_traffic(handle->stream, name, elements * BYTES_PER_ELEMENT);
    return error == cudaSuccess ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle)
{
    *handle = calloc(1, sizeof **handle);
    return card_of(NULL) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_INITIALIZED;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream)
{
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream)
{
    *stream = handle->stream;
    return CUDNN_STATUS_SUCCESS;
}

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }
const char *cudnnGetErrorString(cudnnStatus_t status) { return "an error on the simulated GPU"; }
void cudnnGetLastErrorString(char *text, size_t size) { *text = '\0'; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType kind, int *value)
{
    *value = (int[]){CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL}[kind];
    return CUDNN_STATUS_SUCCESS;
}

/* The graph API */

static size_t size_of(cudnnBackendAttributeType_t type)
{
    switch (type) {
    case CUDNN_TYPE_BOOLEAN:
    case CUDNN_TYPE_CHAR: return 1;
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_VOID_PTR:
    case CUDNN_TYPE_HANDLE: return 8;
    case CUDNN_TYPE_FRACTION: return sizeof(cudnnFraction_t);
    default: return sizeof(int); /* An enumeration, a float or an int32. */
    }
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *descriptor)
{
    *descriptor = calloc(1, sizeof(Descriptor));
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle)
{
    Descriptor *descriptor = handle;
    for (Attribute *next; descriptor && descriptor->attributes; descriptor->attributes = next) {
        next = descriptor->attributes->next;
        free(descriptor->attributes);
    }
    free(descriptor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values)
{
    Descriptor *descriptor = handle;
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
        for (const Descriptor *const *part = values; count-- > 0; part++)
            descriptor->elements += *part ? (*part)->elements : 0;
        return CUDNN_STATUS_SUCCESS;
    }
    if (name == CUDNN_ATTR_TENSOR_DIMENSIONS) {
        descriptor->elements = 1;
        for (int64_t n = 0; n < count; n++)
            descriptor->elements *= ((const int64_t *)values)[n];
    }
    if (name == CUDNN_ATTR_TENSOR_IS_VIRTUAL && *(const bool *)values)
        descriptor->elements = 0;
    Attribute *attribute = malloc(sizeof *attribute + count * size_of(type));
    *attribute = (Attribute){name, count, descriptor->attributes};
    memcpy(attribute->values, values, count * size_of(type));
    descriptor->attributes = attribute;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *count, void *values)
{
    const Descriptor *descriptor = handle;
    const Attribute *attribute = descriptor->attributes;
    while (attribute && attribute->name != name)
        attribute = attribute->next;

    int64_t found = 1;
    if (attribute) {
        found = attribute->count;
        if (values)
            memcpy(values, attribute->values, (room < found ? room : found) * size_of(type));
    } else if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
        /* The caller has made the descriptors that are to be filled in. */
        found = name != CUDNN_ATTR_ENGINE_KNOB_INFO && name != CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
        if (found && room && values)
            (*(Descriptor **)values)->elements = descriptor->elements;
    } else if (type == CUDNN_TYPE_NUMERICAL_NOTE || type == CUDNN_TYPE_BEHAVIOR_NOTE) {
        found = 0;
    } else if (room && values) {
        memset(values, 0, size_of(type));
        if (name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT)
            *(int64_t *)values = 1;
    }
    if (count)
        *count = found;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t pointers)
{
    return run_cudnn(handle, "cudnn_graph", ((Descriptor *)plan)->elements);
}

/* Batch normalization */

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t *tensor)
{
    *tensor = calloc(1, sizeof **tensor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor)
{
    free(tensor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, cudnnDataType_t type,
                                         int rank, const int sizes[], const int strides[])
{
    *tensor = (struct cudnnTensorStruct){1, type, rank};
    while (rank-- > 0)
        tensor->elements *= tensor->sizes[rank] = sizes[rank];
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int room,
                                         cudnnDataType_t *type, int *rank, int sizes[],
                                         int strides[])
{
    *type = tensor->type;
    *rank = tensor->rank;
    for (int n = (room < *rank ? room : *rank) - 1, stride = 1; n >= 0; stride *= sizes[n--]) {
        sizes[n] = tensor->sizes[n];
        strides[n] = stride;
    }
    return CUDNN_STATUS_SUCCESS;
}

typedef cudnnTensorDescriptor_t Tensor;
typedef cudnnActivationDescriptor_t Activation;

static cudnnStatus_t no_workspace(size_t *bytes)
{
    *bytes = 0;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t fused, Tensor x, Tensor z,
    Tensor y, Tensor scale, Activation activation, size_t *bytes)
{
    return no_workspace(bytes);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t fused, Tensor x, Tensor y,
    Tensor dy, Tensor dz, Tensor dx, Tensor scale, Activation activation, size_t *bytes)
{
    return no_workspace(bytes);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t fused,
    Activation activation, Tensor x, size_t *bytes)
{
    return no_workspace(bytes);
}

cudnnStatus_t cudnnBatchNormalizationForwardInference(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, const void *alpha, const void *beta,
    Tensor x_shape, const void *x, Tensor y_shape, void *y, Tensor scale_shape, const void *scale,
    const void *bias, const void *mean, const void *variance, double epsilon)
{
    return run_cudnn(handle, "cudnn_batch_norm", 2 * x_shape->elements);
}

cudnnStatus_t cudnnBatchNormalizationForwardTrainingEx(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t fused, const void *alpha,
    const void *beta, Tensor x_shape, const void *x, Tensor z_shape, const void *z, Tensor y_shape,
    void *y, Tensor scale_shape, const void *scale, const void *bias, double momentum,
    void *running_mean, void *running_variance, double epsilon, void *saved_mean,
    void *saved_variance, Activation activation, void *workspace, size_t workspace_bytes,
    void *reserve, size_t reserve_bytes)
{
    return run_cudnn(handle, "cudnn_batch_norm", 2 * x_shape->elements);
}

cudnnStatus_t cudnnBatchNormalizationBackwardEx(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t fused,
    const void *alpha_data, const void *beta_data, const void *alpha_scale, const void *beta_scale,
    Tensor x_shape, const void *x, Tensor y_shape, const void *y, Tensor dy_shape, const void *dy,
    Tensor dz_shape, void *dz, Tensor dx_shape, void *dx, Tensor scale_shape, const void *scale,
    const void *bias, void *d_scale, void *d_bias, double epsilon, const void *saved_mean,
    const void *saved_variance, Activation activation, void *workspace, size_t workspace_bytes,
    void *reserve, size_t reserve_bytes)
{
    return run_cudnn(handle, "cudnn_batch_norm_backward", 3 * x_shape->elements);
}

/* cuDNN's recurrent networks. torch asks where each weight lies in one flat buffer. */
#include "cudnn_descriptors.h"

struct cudnnRNNStruct {
    cudnnDataType_t type;
    int gates, directions, layers, input, hidden, output;
};

struct cudnnRNNDataStruct {
    double tokens;
};

static size_t width_of(cudnnRNNDescriptor_t net)
{
    return net->type == CUDNN_DATA_DOUBLE ? 8 : net->type == CUDNN_DATA_FLOAT ? 4 : 2;
}

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t *net)
{
    *net = calloc(1, sizeof **net);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateRNNDataDescriptor(cudnnRNNDataDescriptor_t *data)
{
    *data = calloc(1, sizeof **data);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t net)
{
    free(net);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyRNNDataDescriptor(cudnnRNNDataDescriptor_t data)
{
    free(data);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t net, cudnnRNNAlgo_t algorithm,
                                       cudnnRNNMode_t cell, cudnnRNNBiasMode_t biases,
                                       cudnnDirectionMode_t direction, cudnnRNNInputMode_t mode,
                                       cudnnDataType_t type, cudnnDataType_t precision,
                                       cudnnMathType_t math, int32_t input, int32_t hidden,
                                       int32_t projection, int32_t layers,
                                       cudnnDropoutDescriptor_t dropout, uint32_t flags)
{
    int gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
    int directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
    *net = (struct cudnnRNNStruct){type, gates, directions, layers, input, hidden,
                                   projection ?: hidden};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDataDescriptor(cudnnRNNDataDescriptor_t data, cudnnDataType_t type,
                                        cudnnRNNDataLayout_t layout, int longest, int batch,
                                        int width, const int lengths[], void *padding)
{
    for (data->tokens = 0; batch-- > 0;)
        data->tokens += lengths[batch];
    return CUDNN_STATUS_SUCCESS;
}

/* Weights. Each direction of each layer has a matrix for each gate's input, one for each gate's
 * state, perhaps a projection, and then the biases of all but the projection. */

static void matrix_shape(cudnnRNNDescriptor_t net, int layer, int matrix, int *rows, int *columns)
{
    int input = layer < net->directions ? net->input : net->directions * net->output;
    bool projects = matrix == 2 * net->gates;
    *rows = !projects ? net->hidden : net->output < net->hidden ? net->output : 0;
    *columns = projects ? net->hidden : matrix < net->gates ? input : net->output;
}

/* The elements before a matrix. The one past a layer's last is where its biases start. */
static size_t offset_of(cudnnRNNDescriptor_t net, int layer, int matrix)
{
    size_t offset = 0;
    if (layer > 0)
        offset = offset_of(net, layer - 1, 2 * net->gates + 1) + 2UL * net->gates * net->hidden;
    for (int rows, columns; matrix-- > 0; offset += (size_t)rows * columns)
        matrix_shape(net, layer, matrix, &rows, &columns);
    return offset;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle, cudnnRNNDescriptor_t net,
                                         size_t *bytes)
{
    *bytes = offset_of(net, net->layers * net->directions, 0) * width_of(net);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t handle, cudnnRNNDescriptor_t net, int32_t layer,
                                      size_t bytes, const void *weights, int32_t matrix,
                                      cudnnTensorDescriptor_t shape, void **address,
                                      cudnnTensorDescriptor_t bias_shape, void **bias_address)
{
    int rows, columns;
    size_t bias = offset_of(net, layer, 2 * net->gates + 1) + (size_t)matrix * net->hidden;
    matrix_shape(net, layer, matrix, &rows, &columns);
    if (shape)
        cudnnSetTensorNdDescriptor(shape, net->type, 3, (int[]){1, rows, columns}, NULL);
    if (address)
        *address = (char *)weights + offset_of(net, layer, matrix) * width_of(net);
    if (bias_shape)
        cudnnSetTensorNdDescriptor(bias_shape, net->type, 3, (int[]){1, rows, 1}, NULL);
    if (bias_address)
        *bias_address = matrix < 2 * net->gates ? (char *)weights + bias * width_of(net) : NULL;
    return CUDNN_STATUS_SUCCESS;
}

/* Passes */

/* An assumption: a pass keeps each gate's values and the state, for every token. */
static double kept_elements(cudnnRNNDescriptor_t net, cudnnRNNDataDescriptor_t data)
{
    return data->tokens * net->layers * net->directions * (net->gates + 1) * net->hidden;
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t net,
                                        cudnnForwardMode_t mode, cudnnRNNDataDescriptor_t x,
                                        size_t *workspace_bytes, size_t *reserve_bytes)
{
    *workspace_bytes = 0;
    if (reserve_bytes)
        *reserve_bytes = (mode == CUDNN_FWD_MODE_TRAINING) * kept_elements(net, x) * width_of(net);
    return CUDNN_STATUS_SUCCESS;
}

typedef cudnnRNNDataDescriptor_t Data;
typedef cudnnTensorDescriptor_t Tensor;

cudnnStatus_t cudnnRNNForward(cudnnHandle_t handle, cudnnRNNDescriptor_t net,
                              cudnnForwardMode_t mode, const int32_t lengths[], Data x_shape,
                              const void *x, Data y_shape, void *y, Tensor h_shape, const void *hx,
                              void *hy, Tensor c_shape, const void *cx, void *cy,
                              size_t weight_bytes, const void *weights, size_t workspace_bytes,
                              void *workspace, size_t reserve_bytes, void *reserve)
{
    return run_cudnn(handle, "cudnn_rnn", kept_elements(net, x_shape));
}

cudnnStatus_t cudnnRNNBackwardData_v8(cudnnHandle_t handle, cudnnRNNDescriptor_t net,
                                      const int32_t lengths[], Data y_shape, const void *y,
                                      const void *dy, Data x_shape, void *dx, Tensor h_shape,
                                      const void *hx, const void *dhy, void *dhx, Tensor c_shape,
                                      const void *cx, const void *dcy, void *dcx,
                                      size_t weight_bytes, const void *weights,
                                      size_t workspace_bytes, void *workspace,
                                      size_t reserve_bytes, void *reserve)
{
    return run_cudnn(handle, "cudnn_rnn_backward_data", kept_elements(net, x_shape));
}

cudnnStatus_t cudnnRNNBackwardWeights_v8(cudnnHandle_t handle, cudnnRNNDescriptor_t net,
                                         cudnnWgradMode_t mode, const int32_t lengths[],
                                         Data x_shape, const void *x, Tensor h_shape,
                                         const void *hx, Data y_shape, const void *y,
                                         size_t weight_bytes, void *gradients,
                                         size_t workspace_bytes, void *workspace,
                                         size_t reserve_bytes, void *reserve)
{
    return run_cudnn(handle, "cudnn_rnn_backward_weights", kept_elements(net, x_shape));
}

/* What cuDNN's two files share. */
#pragma once

#include <cudnn.h>

#include "simulator.h"

struct cudnnContext {
    cudaStream_t stream;
};

struct cudnnTensorStruct {
    double elements;
    cudnnDataType_t type;
    int rank, sizes[CUDNN_DIM_MAX];
};

/* One launch, which takes the time to read or write that many elements. */
cudnnStatus_t run_cudnn(cudnnHandle_t handle, const char *name, double elements);

/* CUDA graphs. One is the sum of the times of what was launched while it was being captured. */
#include "simulator.h"

struct CUgraph_st {
    unsigned long long id;
    size_t nodes;
    double seconds;
};

/* A process captures one graph at a time, and every stream but the default one is part of it. */
static cudaGraph_t capturing;

static bool is_captured(cudaStream_t stream)
{
    return capturing && stream && stream != cudaStreamLegacy;
}

bool capture(cudaStream_t stream, double seconds)
{
    if (!is_captured(stream))
        return false;
    capturing->nodes++;
    capturing->seconds += seconds;
    return true;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    static unsigned long long begun;
    if (capturing)
        return fail(cudaErrorIllegalState);
    capturing = malloc(sizeof *capturing);
    *capturing = (struct CUgraph_st){++begun};
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
{
    *graph = capturing;
    capturing = NULL;
    return *graph ? cudaSuccess : fail(cudaErrorIllegalState);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
{
    *status = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **edges,
#endif
                                     size_t *dependency_count)
{
    if (id)
        *id = is_captured(stream) ? capturing->id : 0;
    if (graph)
        *graph = is_captured(stream) ? capturing : NULL;
    if (dependency_count)
        *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count)
{
    *count = nodes ? 0 : graph->nodes;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph,
                                          unsigned long long flags)
{
    cudaGraph_t copy = malloc(sizeof *copy);
    *copy = *graph;
    *runnable = (cudaGraphExec_t)copy;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream)
{
    return enqueue(stream, __func__, ((cudaGraph_t)runnable)->seconds);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    free(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable)
{
    return cudaGraphDestroy((cudaGraph_t)runnable);
}

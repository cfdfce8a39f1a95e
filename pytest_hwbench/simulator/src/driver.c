/* The part of the driver API that torch and Triton use beside the runtime.
 *
 * The driver's error codes equal the runtime's wherever both have one.
 */
#include <dlfcn.h>
#include <string.h>

#include "simulator.h"

CUresult cuInit(unsigned flags) { return (CUresult)cudaGetDeviceCount(&(int){0}); }
CUresult cuDeviceGetCount(int *count) { return (CUresult)cudaGetDeviceCount(count); }
CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaDriverGetVersion(version); }
CUresult cuCtxGetDevice(CUdevice *device) { return (CUresult)cudaGetDevice(device); }

CUresult cuDeviceGet(CUdevice *device, int index)
{
    const Card *card;
    return (CUresult)find_card(*device = index, &card);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    return (CUresult)cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, device);
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "an error on the simulated GPU";
    return CUDA_SUCCESS;
}

/* Contexts. A device has one, whose handle is its index plus one. */

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    const Card *card;
    *context = (CUcontext)(intptr_t)(device + 1);
    return (CUresult)use_device(device, &card);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    const Card *card = NULL;
    cudaError_t error = find_card(device, &card);
    *flags = 0;
    *active = card && has_context(card);
    return card ? CUDA_SUCCESS : (CUresult)error;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    int active;
    CUresult error = cuDevicePrimaryCtxGetState(current_device(), &(unsigned){0}, &active);
    *context = active ? (CUcontext)(intptr_t)(current_device() + 1) : NULL;
    return error;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    return context ? (CUresult)cudaSetDevice((intptr_t)context - 1) : CUDA_SUCCESS;
}

/* Kernels that are compiled at run time. A function's handle is its name. */

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    *function = (CUfunction)strdup(name);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function)
{
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = 32; break;
    default: *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra)
{
    dim3 grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
    return (CUresult)launch_threads(stream, (const char *)function, grid, block);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function,
                                                     int block_size, size_t shared_bytes)
{
    return (CUresult)cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, block_size,
                                                                   shared_bytes);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *how, CUfunction function, void **arguments,
                          void **extra)
{
    return cuLaunchKernel(function, how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX,
                          how->blockDimY, how->blockDimZ, 0, how->hStream, arguments, extra);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer)
{
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
        return CUDA_ERROR_NOT_SUPPORTED;
    *(CUdeviceptr *)value = pointer;
    return CUDA_SUCCESS;
}

/* torch looks up all the driver's functions that it might need, and insists on finding each. */

static CUresult unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result)
{
    *function = dlsym(RTLD_DEFAULT, name) ?: (void *)unsupported;
    if (result)
        *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *result)
{
    return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}
#endif

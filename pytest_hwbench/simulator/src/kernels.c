/* Kernels that were compiled into torch: their names, and how long a launch of one takes. */
#include <string.h>

#include "simulator.h"

#define NAME_BUCKETS 16381

typedef struct Kernel {
    const void *function;
    const char *name;
    struct Kernel *next;
} Kernel;

typedef struct {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
} Configuration;

static Kernel *kernels[NAME_BUCKETS];
static __thread Configuration pushed;

/* nvcc makes each library call these as it is loaded. */

void **__cudaRegisterFatBinary(void *binary)
{
    static void *handle;
    return &handle;
}

void __cudaRegisterFunction(void **binary, const void *function, char *device_function,
                            const char *name)
{
    Kernel **bucket = &kernels[(uintptr_t)function % NAME_BUCKETS];
    Kernel *kernel = malloc(sizeof *kernel);
    *kernel = (Kernel){function, name, *bucket};
    *bucket = kernel;
}

static const char *name_of(const void *function)
{
    Kernel *kernel = kernels[(uintptr_t)function % NAME_BUCKETS];
    while (kernel && kernel->function != function)
        kernel = kernel->next;
    return kernel ? kernel->name : "kernel";
}

/* Launching */

cudaError_t launch_threads(cudaStream_t stream, const char *name, dim3 grid, dim3 block)
{
    /* What an elementwise kernel's thread reads and writes. Only the grid is known here. */
    const double bytes_per_thread = 32;
    double threads = (double)grid.x * grid.y * grid.z * block.x * block.y * block.z;
    if (threads == 0 || block.x * block.y * block.z > 1024 || grid.y > 65535 || grid.z > 65535)
        return fail(cudaErrorInvalidConfiguration);
    return enqueue_traffic(stream, name, threads * bytes_per_thread);
}

int launch_stub(const char *name) { return enqueue(NULL, name, 0); }

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream)
{
    const char *name = name_of(function);
    if (strstr(name, "spin_kernel")) { /* torch.cuda._sleep(cycles) */
        int64_t cycles = *(int64_t *)arguments[0];
        return enqueue(stream, name, cycles / BOOST_HERTZ);
    }
    return launch_threads(stream, name, grid, block);
}

cudaError_t cudaLaunchCooperativeKernel(const void *function, dim3 grid, dim3 block,
                                        void **arguments, size_t shared_bytes, cudaStream_t stream)
{
    return cudaLaunchKernel(function, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *function,
                                void **arguments)
{
    return cudaLaunchKernel(function, how->gridDim, how->blockDim, arguments,
                            how->dynamicSmemBytes, how->stream);
}

/* What `kernel<<<grid, block>>>(...)` is compiled to */

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream)
{
    pushed = (Configuration){grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                       cudaStream_t *stream)
{
    *grid = pushed.grid;
    *block = pushed.block;
    *shared_bytes = pushed.shared_bytes;
    *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function)
{
    *kernel = function;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, cudaStream_t stream)
{
    return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

/* What libraries ask about a kernel before they launch it */

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function)
{
    const Card *card;
    TRY(use_device(current_device(), &card));
    /* CUB knows only the versions that torch was built for, so an 8.9 runs the code of an 8.6. */
    int minor = card->major < 8 ? card->minor : card->major == 8 && card->minor >= 6 ? 6 : 0;
    int version = 10 * card->major + minor;
    /* Nor has it a policy for a card older than its toolkit's oldest. */
    int oldest = CUDART_VERSION >= 13000 ? 75 : 50;
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024,
        .numRegs = 32,
        .binaryVersion = version,
        .ptxVersion = version < oldest ? oldest : version,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *function, int block_size, size_t shared_bytes, unsigned flags)
{
    *blocks = block_size > 0 ? 2048 / block_size : 0;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function,
                                                          int block_size, size_t shared_bytes)
{
    return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, block_size,
                                                                  shared_bytes, 0);
}

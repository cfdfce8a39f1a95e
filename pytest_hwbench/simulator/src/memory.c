/* Device and pinned memory.
 *
 * Device memory is addresses with nothing behind them, so it costs the host nothing, and the host
 * faults if it touches them. The bytes of a small copy are kept under their address and size, so
 * that the sizes and indices that libraries exchange come back. Everything else reads as zeros.
 */
#include <string.h>
#include <sys/mman.h>

#include "simulator.h"

#define PAGE_BYTES (2UL << 20)
#define KEPT_COPIES 262139 /* A prime. A copy takes the place of an earlier one with its hash. */

typedef struct Block {
    char *start;
    size_t size;
    int device; /* -1 for pinned host memory. */
    struct Block *next;
} Block;

typedef struct {
    const void *address;
    size_t size;
    void *bytes;
} Copy;

/* What cuMemCreate returns, for the allocator's expandable segments. */
typedef struct {
    const Card *card;
    size_t size;
} Pages;

static Block *blocks;
static Copy copies[KEPT_COPIES];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread bool reads_zeros;

static void add_block(void *start, size_t size, int device)
{
    Block *block = malloc(sizeof *block);
    HOLD(mutex);
    *block = (Block){start, size, device, blocks};
    blocks = block;
}

static bool remove_block(void *start, Block *removed)
{
    HOLD(mutex);
    for (Block **link = &blocks; *link; link = &(*link)->next)
        if ((*link)->start == start) {
            *removed = **link;
            free(*link);
            *link = removed->next;
            return true;
        }
    return false;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer)
{
    *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    HOLD(mutex);
    for (Block *block = blocks; block; block = block->next)
        if ((size_t)((const char *)pointer - block->start) < block->size) {
            found->type = block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
            found->device = block->device < 0 ? current_device() : block->device;
            break;
        }
    return cudaSuccess;
}

/* Allocating */

static cudaError_t map(void **pointer, size_t size, int device)
{
    int access = device < 0 ? PROT_READ | PROT_WRITE : PROT_NONE;
    *pointer = mmap(NULL, size ?: 1, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*pointer == MAP_FAILED)
        return fail(cudaErrorMemoryAllocation);
    add_block(*pointer, size ?: 1, device);
    return cudaSuccess;
}

static cudaError_t unmap(void *pointer, Block *block)
{
    if (!remove_block(pointer, block))
        return fail(cudaErrorInvalidValue);
    munmap(pointer, block->size);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t size)
{
    const Card *card;
    TRY(use_device(current_device(), &card));
    if (!take_bytes(card, size ?: 1))
        return fail(cudaErrorMemoryAllocation);
    return map(pointer, size, current_device());
}

cudaError_t cudaFree(void *pointer)
{
    const Card *card;
    Block block;
    if (!pointer) /* The usual way to open a context. */
        return use_device(current_device(), &card);
    TRY(cudaDeviceSynchronize());
    TRY(unmap(pointer, &block));
    TRY(find_card(block.device, &card));
    return_bytes(card, block.size);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    const Card *card;
    TRY(use_device(current_device(), &card));
    *free = free_bytes(card);
    *total = card->memory_bytes;
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags)
{
    const Card *card;
    TRY(use_device(current_device(), &card));
    return map(pointer, size, -1);
}

cudaError_t cudaFreeHost(void *pointer) { return unmap(pointer, &(Block){0}); }

cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned flags)
{
    add_block(pointer, size, -1);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *pointer)
{
    return remove_block(pointer, &(Block){0}) ? cudaSuccess : fail(cudaErrorInvalidValue);
}

/* The driver's calls for expandable segments */

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    return (CUresult)map((void **)address, size, current_device());
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size)
{
    return (CUresult)unmap((void *)address, &(Block){0});
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
    const Card *card;
    cudaError_t error = use_device(properties->location.id, &card);
    if (error != cudaSuccess)
        return (CUresult)error;
    if (!take_bytes(card, size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    Pages *pages = malloc(sizeof *pages);
    *pages = (Pages){card, size};
    *handle = (CUmemGenericAllocationHandle)pages;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    Pages *pages = (Pages *)handle;
    return_bytes(pages->card, pages->size);
    free(pages);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags)
{
    *size = PAGE_BYTES;
    return CUDA_SUCCESS;
}

/* Copying */

static Copy *slot_of(const void *address, size_t size)
{
    return &copies[((uintptr_t)address + size * 2654435761UL) % KEPT_COPIES];
}

void keep_bytes(const void *address, const void *bytes, size_t size)
{
    Copy *slot = slot_of(address, size);
    HOLD(mutex);
    if (bytes && size <= MAX_KEPT_BYTES)
        *slot = (Copy){address, size, memcpy(realloc(slot->bytes, size + 1), bytes, size)};
    else if (slot->address == address)
        slot->address = NULL;
}

bool kept_bytes(const void *address, void *bytes, size_t size)
{
    Copy *slot = slot_of(address, size);
    HOLD(mutex);
    if (!size || slot->address != address || slot->size != size)
        return false;
    memcpy(bytes, slot->bytes, size);
    return true;
}

/* Kernels write nothing, so a size that an operator computes and reads back would be the bytes of
 * whichever tensor had that address before. The worker's counter hides them while one runs. */
void hwbench_hide_kept_bytes(bool hides) { reads_zeros = hides; }

static enum cudaMemoryType type_of(const void *pointer)
{
    struct cudaPointerAttributes found;
    cudaPointerGetAttributes(&found, pointer);
    return found.type;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    bool guess = kind == cudaMemcpyDefault, both = kind == cudaMemcpyDeviceToDevice;
    bool from_device = guess ? type_of(source) == cudaMemoryTypeDevice
                             : both || kind == cudaMemcpyDeviceToHost;
    bool to_device = guess ? type_of(target) == cudaMemoryTypeDevice
                           : both || kind == cudaMemcpyHostToDevice;
    if (from_device && to_device) {
        char bytes[MAX_KEPT_BYTES];
        keep_bytes(target, kept_bytes(source, bytes, size) ? bytes : NULL, size);
        return enqueue_traffic(stream, "Memcpy DtoD", 2.0 * size);
    }
    if (to_device) {
        keep_bytes(target, source, size);
        return enqueue(stream, "Memcpy HtoD", size / host_link_bytes_per_second(card_of(stream)));
    }
    if (!from_device)
        memmove(target, source, size);
    else if (size && (reads_zeros || !kept_bytes(source, target, size))) {
        const Card *card = card_of(stream);
        memset(target, 0, size);
        *(char *)target = card && card->corrupts;
    }
    TRY(enqueue(stream, "Memcpy DtoH", size / host_link_bytes_per_second(card_of(stream))));
    /* A copy to memory that is not pinned returns only when it is done. */
    return type_of(target) == cudaMemoryTypeHost ? cudaSuccess : drain(stream);
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind)
{
    TRY(cudaMemcpyAsync(target, source, size, kind, NULL));
    report(true, __func__);
    return drain(NULL);
}

cudaError_t cudaMemcpyPeerAsync(void *target, int target_device, const void *source,
                                int source_device, size_t size, cudaStream_t stream)
{
    return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy2DAsync(void *target, size_t target_pitch, const void *source,
                              size_t source_pitch, size_t width, size_t height,
                              enum cudaMemcpyKind kind, cudaStream_t stream)
{
    if (kind == cudaMemcpyDeviceToHost)
        for (size_t row = 0; row < height; row++)
            memset((char *)target + row * target_pitch, 0, width);
    return enqueue_traffic(stream, "Memcpy 2D", 2.0 * width * height);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream)
{
    keep_bytes(target, NULL, size);
    return enqueue_traffic(stream, "Memset", size);
}

cudaError_t cudaMemset(void *target, int value, size_t size)
{
    return cudaMemsetAsync(target, value, size, NULL);
}

/* NCCL.
 *
 * A collective takes the time to move its bytes, and does not wait for the other ranks. Each rank
 * takes it that they sent what it did, so one rank can also run alone. The exception is a small
 * broadcast, which really carries the root's bytes, through a file.
 */
#include <limits.h>
#include <nccl.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "simulator.h"

/* Assumptions. Real figures depend on the links between the cards. */
#define LINK_BYTES_PER_SECOND 100e9
#define BUFFER_BYTES (512UL << 20)

struct ncclComm {
    int size, rank;
    uint64_t id;
    unsigned long broadcasts, splits;
};

static size_t size_of(ncclDataType_t type)
{
    switch (type) {
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4;
    case ncclFloat16:
    case ncclBfloat16: return 2;
    default: return 1;
    }
}

/* `bytes` are the whole array's. In a ring, each rank sends all of it but its own share. */
static ncclResult_t exchange(const char *name, double bytes, ncclComm_t comm, cudaStream_t stream)
{
    const Card *card = card_of(stream);
    double rate = card && card->nvlink_down ? host_link_bytes_per_second(card) : LINK_BYTES_PER_SECOND;
    double seconds = bytes * (comm->size - 1) / comm->size / rate;
    return enqueue(stream, name, seconds) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

/* Communicators */

ncclResult_t ncclGetVersion(int *version)
{
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) { return "an error on the simulated GPU"; }
const char *ncclGetLastError(ncclComm_t comm) { return cudaGetErrorString(cudaPeekAtLastError()); }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    return getrandom(id, sizeof *id, 0) == sizeof *id ? ncclSuccess : ncclSystemError;
}

static ncclResult_t create(ncclComm_t *comm, int size, int rank, uint64_t id)
{
    /* Only a process's first communicator pays for buffers. */
    static void *buffers;
    if (!buffers && cudaMalloc(&buffers, BUFFER_BYTES) != cudaSuccess)
        return ncclUnhandledCudaError;
    *comm = malloc(sizeof **comm);
    **comm = (struct ncclComm){size, rank, id};
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank)
{
    uint64_t short_id;
    memcpy(&short_id, &id, sizeof short_id);
    return create(comm, size, rank, short_id);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    return ncclCommInitRank(comm, size, id, rank);
}

/* A rank can't know how many others chose its colour, so the part keeps the size of the whole.
 * torch gives each rank its place in the part as its key. */
ncclResult_t ncclCommSplit(ncclComm_t whole, int colour, int key, ncclComm_t *part,
                           ncclConfig_t *config)
{
    uint64_t id = (whole->id * 31 + ++whole->splits) * 31 + colour;
    *part = NULL;
    return colour == NCCL_SPLIT_NOCOLOR ? ncclSuccess : create(part, whole->size, key, id);
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size)
{
    *size = comm->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank)
{
    *rank = comm->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error)
{
    *error = ncclSuccess;
    return ncclSuccess;
}

/* Collectives */

#define SCALE(type, bytes, count, factor) \
    for (size_t n = 0; n < (count); n++) \
    ((type *)(bytes))[n] *= (factor)

ncclResult_t ncclAllReduce(const void *source, void *target, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream)
{
    _Alignas(8) char bytes[MAX_KEPT_BYTES];
    size_t size = count * size_of(type);
    bool known = kept_bytes(source, bytes, size);
    if (known && operation == ncclSum)
        switch (type) {
        case ncclFloat32: SCALE(float, bytes, count, comm->size); break;
        case ncclFloat64: SCALE(double, bytes, count, comm->size); break;
        case ncclInt32: SCALE(int32_t, bytes, count, comm->size); break;
        case ncclInt64: SCALE(int64_t, bytes, count, comm->size); break;
        default: known = false;
        }
    keep_bytes(target, known ? bytes : NULL, size);
    return exchange("ncclDevKernel_AllReduce", 2.0 * size, comm, stream);
}

ncclResult_t ncclAllGather(const void *source, void *target, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    char bytes[MAX_KEPT_BYTES];
    size_t size = count * size_of(type), whole = size * comm->size;
    bool known = kept_bytes(source, bytes, size);
    /* It may be read back in pieces, or whole. */
    for (int rank = 0; rank < comm->size; rank++) {
        keep_bytes((char *)target + rank * size, known ? bytes : NULL, size);
        if (known && whole <= MAX_KEPT_BYTES)
            memmove(bytes + rank * size, bytes, size);
    }
    keep_bytes(target, known ? bytes : NULL, whole);
    return exchange("ncclDevKernel_AllGather", whole, comm, stream);
}

/* The root writes a file, which is empty if it does not know its bytes. The others wait for it. */
static bool share(char *bytes, size_t size, bool known, int root, ncclComm_t comm)
{
    char path[PATH_MAX], draft[PATH_MAX + 8];
    snprintf(path, sizeof path, "%s/%lx-%lu", machine_folder(), comm->id, comm->broadcasts++);
    snprintf(draft, sizeof draft, "%s.draft", path);
    FILE *file;
    if (comm->rank == root) {
        if ((file = fopen(draft, "wb"))) {
            fwrite(bytes, 1, known ? size : 0, file);
            fclose(file);
            rename(draft, path);
        }
        return known;
    }
    while (!(file = fopen(path, "rb")))
        usleep(1000);
    known = fread(bytes, 1, size, file) == size;
    fclose(file);
    return known;
}

ncclResult_t ncclBroadcast(const void *source, void *target, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream)
{
    char bytes[MAX_KEPT_BYTES];
    size_t size = count * size_of(type);
    bool known = kept_bytes(source, bytes, size);
    bool integers = type <= ncclUint64; /* Sizes, indices and pickles, and not weights. */
    if (integers && size <= MAX_KEPT_BYTES && !counting())
        known = share(bytes, size, known, root, comm);
    keep_bytes(target, known ? bytes : NULL, size);
    return exchange("ncclDevKernel_Broadcast", size, comm, stream);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream)
{
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclReduce(const void *source, void *target, size_t count, ncclDataType_t type,
                        ncclRedOp_t operation, int root, ncclComm_t comm, cudaStream_t stream)
{
    return exchange("ncclDevKernel_Reduce", count * size_of(type), comm, stream);
}

ncclResult_t ncclReduceScatter(const void *source, void *target, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream)
{
    size_t whole = count * size_of(type) * comm->size;
    return exchange("ncclDevKernel_ReduceScatter", whole, comm, stream);
}

ncclResult_t ncclAlltoAll(const void *source, void *target, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream)
{
    return exchange("ncclDevKernel_AllToAll", count * size_of(type) * comm->size, comm, stream);
}

ncclResult_t ncclSend(const void *source, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return exchange("ncclDevKernel_SendRecv", count * size_of(type), comm, stream);
}

ncclResult_t ncclRecv(void *target, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return ncclSend(target, count, type, peer, comm, stream);
}

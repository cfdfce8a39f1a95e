/* What the simulated CUDA libraries share inside one process.
 *
 * They define the vendor's own functions against the vendor's own headers, and are preloaded so
 * that torch calls them in place of the real ones. A kernel only takes time: it computes nothing.
 */
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>

#include "cards.h"

/* The largest copy whose bytes are kept. */
#define MAX_KEPT_BYTES 65536

/* Holds a mutex until the end of the enclosing block. */
static inline void unlock(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }
#define HOLD(mutex) \
    __attribute__((cleanup(unlock))) pthread_mutex_t *held = (pthread_mutex_lock(&mutex), &mutex)

/* Returns from the enclosing function if a call fails. */
#define TRY(call) \
    do { \
        cudaError_t error_ = (call); \
        if (error_ != cudaSuccess) \
            return error_; \
    } while (0)

/* devices.c */
cudaError_t fail(cudaError_t error); /* Notes an error for cudaGetLastError, and returns it. */
cudaError_t find_card(int device, const Card **card);
cudaError_t use_device(int device, const Card **card); /* Opens its context if need be. */
int current_device(void);

/* observer.c */
void report(bool is_sync, const char *name); /* Tells a counter of a launch or a sync. */

/* streams.c */
double now(void);
const Card *card_of(cudaStream_t stream); /* NULL if the device can't be used. */
cudaError_t enqueue(cudaStream_t stream, const char *name, double seconds);
cudaError_t enqueue_traffic(cudaStream_t stream, const char *name, double bytes);
cudaError_t drain(cudaStream_t stream);

/* graphs.c */
bool capture(cudaStream_t stream, double seconds); /* Whether a graph takes the launch instead. */

/* kernels.c */
cudaError_t launch_threads(cudaStream_t stream, const char *name, dim3 grid, dim3 block);

/* memory.c */
void keep_bytes(const void *address, const void *bytes, size_t size); /* NULL bytes forget. */
bool kept_bytes(const void *address, void *bytes, size_t size);

/* cupti.c */
void trace_kernel(const char *name, int device, int stream, double start, double end);
void trace_synchronization(double start);

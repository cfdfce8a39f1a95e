/* The device's clock: streams and events.
 *
 * A stream is the time at which its queued work will end. A launch moves that time on and returns
 * at once, an event copies it, and a synchronization sleeps until it. Streams, and processes, do
 * not slow each other.
 */
#include <math.h>
#include <time.h>

#include "simulator.h"

#define SHORTEST_KERNEL_SECONDS 2e-6
/* A launch waits when this many are pending, as it does on a real card. */
#define QUEUE_LENGTH 1024

struct CUstream_st {
    int device, id, priority;
    double busy_until;
};

struct CUevent_st {
    int device;
    unsigned flags;
    double reached_at; /* 0 until it is recorded. */
};

typedef struct {
    struct CUstream_st default_stream;
    double busy_until;
    double ends[QUEUE_LENGTH];
    unsigned long launches;
} Device;

static Device devices[MAX_CARDS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void sleep_until(double moment)
{
    struct timespec time = {.tv_sec = moment, .tv_nsec = fmod(moment, 1) * 1e9};
    while (now() < moment)
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
}

static cudaStream_t resolve(cudaStream_t stream)
{
    if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread)
        return stream;
    stream = &devices[current_device()].default_stream;
    stream->device = current_device();
    return stream;
}

static cudaError_t finish(int device, double moment)
{
    const Card *card;
    sleep_until(moment);
    return find_card(device, &card);
}

static cudaError_t query(int device, double moment)
{
    const Card *card;
    TRY(find_card(device, &card));
    return now() >= moment ? cudaSuccess : cudaErrorNotReady;
}

const Card *card_of(cudaStream_t stream)
{
    const Card *card;
    return use_device(resolve(stream)->device, &card) == cudaSuccess ? card : NULL;
}

cudaError_t enqueue(cudaStream_t stream, const char *name, double seconds)
{
    const Card *card;
    cudaStream_t given = stream;
    stream = resolve(stream);
    TRY(use_device(stream->device, &card));
    report(false, name);
    if (capture(given, fmax(seconds, SHORTEST_KERNEL_SECONDS)) || counting())
        return cudaSuccess;
    count_launch(card);
    Device *device = &devices[stream->device];
    double start, end, room_at;
    {
        HOLD(mutex);
        start = fmax(now(), stream->busy_until);
        end = stream->busy_until = start + fmax(seconds, SHORTEST_KERNEL_SECONDS) * card->slowdown;
        device->busy_until = fmax(device->busy_until, end);
        double *oldest = &device->ends[device->launches++ % QUEUE_LENGTH];
        room_at = *oldest;
        *oldest = end;
    }
    trace_kernel(name, stream->device, stream->id, start, end);
    sleep_until(room_at);
    return cudaSuccess;
}

cudaError_t enqueue_traffic(cudaStream_t stream, const char *name, double bytes)
{
    const Card *card = card_of(stream);
    return card ? enqueue(stream, name, bytes / card->bytes_per_second) : cudaPeekAtLastError();
}

cudaError_t drain(cudaStream_t stream)
{
    stream = resolve(stream);
    return finish(stream->device, stream->busy_until);
}

cudaError_t cudaDeviceSynchronize(void)
{
    report(true, __func__);
    return finish(current_device(), devices[current_device()].busy_until);
}

/* Streams */

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
{
    static int created;
    const Card *card;
    TRY(use_device(current_device(), &card));
    HOLD(mutex);
    *stream = malloc(sizeof **stream);
    **stream = (struct CUstream_st){current_device(), ++created, priority, 0};
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    free(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    double start = now();
    report(true, __func__);
    TRY(drain(stream));
    trace_synchronization(start);
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    stream = resolve(stream);
    return query(stream->device, stream->busy_until);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    stream = resolve(stream);
    HOLD(mutex);
    stream->busy_until = fmax(stream->busy_until, event->reached_at);
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority)
{
    *priority = resolve(stream)->priority;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

/* Events */

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    const Card *card;
    TRY(use_device(current_device(), &card));
    *event = malloc(sizeof **event);
    **event = (struct CUevent_st){current_device(), flags, 0};
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    stream = resolve(stream);
    if (stream->device != event->device)
        return fail(cudaErrorInvalidResourceHandle);
    event->reached_at = fmax(now(), stream->busy_until);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags)
{
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event->device, event->reached_at); }

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    report(true, __func__);
    return finish(event->device, event->reached_at);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end)
{
    if (!start->reached_at || !end->reached_at
        || (start->flags | end->flags) & cudaEventDisableTiming)
        return fail(cudaErrorInvalidResourceHandle);
    TRY(cudaEventQuery(start));
    TRY(cudaEventQuery(end));
    *milliseconds = (end->reached_at - start->reached_at) * 1000;
    return cudaSuccess;
}

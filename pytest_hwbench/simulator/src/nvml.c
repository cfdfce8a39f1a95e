/* NVML, as nvidia-ml-py and torch call it. A device handle is a pointer to its Card.
 *
 * With OLD_NVML defined, the calls that drivers before 510 lack are left out.
 */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "cards.h"

#define BUSY_MILLIWATTS 250000
#define UNCORRECTED 1

typedef enum {
    SUCCESS = 0,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    GPU_IS_LOST = 15,
} Status;

typedef struct {
    unsigned long long total, free, used;
} Memory;

typedef struct {
    unsigned pid;
    unsigned long long used_bytes;
    unsigned gpu_instance, compute_instance;
} Process;

typedef struct {
    unsigned version, sensor;
    int celsius;
} Temperature;

static Status state_of(const Card *card)
{
    return is_lost(card) ? GPU_IS_LOST : SUCCESS;
}

/* A MIG slice has no sensors of its own. */
static Status sensor_of(const Card *card)
{
    return card->parent >= 0 ? NOT_SUPPORTED : state_of(card);
}

Status nvmlInit_v2(void) { return cuda_driver_version() ? SUCCESS : DRIVER_NOT_LOADED; }
Status nvmlInit(void) { return nvmlInit_v2(); }
Status nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
Status nvmlShutdown(void) { return SUCCESS; }

Status nvmlSystemGetDriverVersion(char *text, unsigned size)
{
    snprintf(text, size, "simulated");
    return SUCCESS;
}

Status nvmlSystemGetCudaDriverVersion_v2(int *version)
{
    *version = cuda_driver_version();
    return SUCCESS;
}

Status nvmlSystemGetCudaDriverVersion(int *version)
{
    return nvmlSystemGetCudaDriverVersion_v2(version);
}

/* Finding devices */

Status nvmlDeviceGetCount_v2(unsigned *whole_cards)
{
    int count;
    const Card *all = cards(&count);
    for (*whole_cards = 0; count-- > 0;)
        *whole_cards += all[count].parent < 0;
    return SUCCESS;
}

Status nvmlDeviceGetHandleByIndex_v2(unsigned index, const Card **card)
{
    int count;
    const Card *all = cards(&count);
    if (index >= (unsigned)count || all[index].parent >= 0)
        return INVALID_ARGUMENT;
    return state_of(*card = &all[index]);
}

Status nvmlDeviceGetHandleByUUID(const char *uuid, const Card **card)
{
    int count;
    for (const Card *all = cards(&count); count-- > 0;)
        if (strcmp(all[count].uuid, uuid) == 0)
            return state_of(*card = &all[count]);
    return NOT_FOUND;
}

Status nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, const Card **card)
{
    unsigned index;
    if (sscanf(bus_id, "%*x:%x", &index) != 1)
        return INVALID_ARGUMENT;
    return nvmlDeviceGetHandleByIndex_v2(index, card);
}

Status nvmlDeviceGetMigMode(const Card *card, unsigned *current, unsigned *pending)
{
    *current = *pending = first_slice(card) != NULL;
    return card->major < 8 ? NOT_SUPPORTED : state_of(card);
}

Status nvmlDeviceGetMaxMigDeviceCount(const Card *card, unsigned *count)
{
    *count = 7;
    return state_of(card);
}

Status nvmlDeviceGetMigDeviceHandleByIndex(const Card *card, unsigned index, const Card **slice)
{
    int count;
    const Card *all = cards(&count), *first = first_slice(card);
    if (!first || first - all + index >= count || first[index].parent != first->parent)
        return NOT_FOUND;
    *slice = first + index;
    return SUCCESS;
}

Status nvmlDeviceGetDeviceHandleFromMigDeviceHandle(const Card *slice, const Card **card)
{
    return slice->parent < 0 ? INVALID_ARGUMENT : nvmlDeviceGetHandleByIndex_v2(slice->parent, card);
}

/* What a device is */

Status nvmlDeviceGetUUID(const Card *card, char *text, unsigned size)
{
    snprintf(text, size, "%s", card->uuid);
    return state_of(card);
}

Status nvmlDeviceGetName(const Card *card, char *text, unsigned size)
{
    snprintf(text, size, "%s", card->name);
    return state_of(card);
}

Status nvmlDeviceGetCudaComputeCapability(const Card *card, int *major, int *minor)
{
    *major = card->major;
    *minor = card->minor;
    return card->parent >= 0 ? INVALID_ARGUMENT : state_of(card);
}

Status nvmlDeviceGetMemoryInfo(const Card *card, Memory *memory)
{
    size_t free = free_bytes(card);
    *memory = (Memory){card->memory_bytes, free, card->memory_bytes - free};
    return state_of(card);
}

Status nvmlDeviceGetCpuAffinity(const Card *card, unsigned words, unsigned long *mask)
{
    memset(mask, 0, words * sizeof *mask);
    for (int core = card->first_core; core <= card->last_core && core < 64 * (int)words; core++)
        mask[core / 64] |= 1UL << core % 64;
    return sensor_of(card);
}

/* torch looks these up along with the calls that it needs, and can do without their answers. */
Status nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
Status nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
Status nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
Status nvmlDeviceGetComputeRunningProcesses(void) { return NOT_SUPPORTED; }

/* Readings */

Status nvmlDeviceGetClockInfo(const Card *card, int kind, unsigned *megahertz)
{
    *megahertz = clock_hertz(card) / 1e6 + 0.5;
    return sensor_of(card);
}

Status nvmlDeviceGetPowerUsage(const Card *card, unsigned *milliwatts)
{
    *milliwatts = BUSY_MILLIWATTS;
    return sensor_of(card);
}

Status nvmlDeviceGetTotalEnergyConsumption(const Card *card, unsigned long long *millijoules)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    *millijoules = (time.tv_sec + time.tv_nsec / 1e9) * BUSY_MILLIWATTS;
    return sensor_of(card);
}

Status nvmlDeviceGetTemperature(const Card *card, unsigned sensor, int *celsius)
{
    *celsius = card->throttle_reasons ? 90 : 60;
    return sensor_of(card);
}

Status nvmlDeviceGetCurrentClocksThrottleReasons(const Card *card, unsigned long long *reasons)
{
    *reasons = card->throttle_reasons;
    return sensor_of(card);
}

Status nvmlDeviceGetTotalEccErrors(const Card *card, int kind, int span, unsigned long long *count)
{
    *count = kind == UNCORRECTED ? card->ecc_errors : 0;
    return sensor_of(card);
}

Status nvmlDeviceGetNvLinkState(const Card *card, unsigned link, unsigned *is_active)
{
    *is_active = !card->nvlink_down;
    return link < (unsigned)card->nvlinks ? sensor_of(card) : NOT_SUPPORTED;
}

Status nvmlDeviceGetCurrPcieLinkWidth(const Card *card, unsigned *lanes)
{
    *lanes = card->pcie_lanes;
    return sensor_of(card);
}

Status nvmlDeviceGetMaxPcieLinkWidth(const Card *card, unsigned *lanes)
{
    *lanes = PCIE_LANES;
    return sensor_of(card);
}

Status nvmlDeviceGetComputeRunningProcesses_v2(const Card *card, unsigned *room, Process *list)
{
    int pids[MAX_CONTEXTS + 1];
    size_t bytes[MAX_CONTEXTS + 1];
    unsigned count = list_contexts(card, pids, bytes), given = *room;
    if (card->other_pid) {
        pids[count] = card->other_pid;
        bytes[count++] = card->taken_bytes;
    }
    *room = count;
    if (count > given)
        return INSUFFICIENT_SIZE;
    while (count-- > 0)
        list[count] = (Process){.pid = pids[count], .used_bytes = bytes[count]};
    return state_of(card);
}

#ifndef OLD_NVML
Status nvmlDeviceGetComputeRunningProcesses_v3(const Card *card, unsigned *room, Process *list)
{
    return nvmlDeviceGetComputeRunningProcesses_v2(card, room, list);
}

Status nvmlDeviceGetCurrentClocksEventReasons(const Card *card, unsigned long long *reasons)
{
    return nvmlDeviceGetCurrentClocksThrottleReasons(card, reasons);
}

Status nvmlDeviceGetTemperatureV(const Card *card, Temperature *reading)
{
    return nvmlDeviceGetTemperature(card, reading->sensor, &reading->celsius);
}
#endif

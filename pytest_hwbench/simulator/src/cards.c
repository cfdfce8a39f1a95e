#include "cards.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* A card's part of the shared file. A context is alive while its process locks its entry. */
typedef struct {
    atomic_long launches;
    atomic_size_t context_bytes[MAX_CONTEXTS];
} Usage;

static Card table[MAX_CARDS];
static int card_count, driver_version;
static char folder[PATH_MAX / 2];
static bool counts_work;
static int usage_file;
static Usage *usage;
static atomic_size_t *own_bytes[MAX_CARDS];
static pthread_once_t loaded = PTHREAD_ONCE_INIT;

static bool read_card(FILE *file, Card *c)
{
    return fscanf(file,
                  "%63s %d %d %d %zu %zu %d %lf %lf %lf %lf %lf %u %d %d %ld %d %d %d %d %d %d "
                  "%95[^\n]",
                  c->uuid, &c->parent, &c->major, &c->minor, &c->memory_bytes, &c->taken_bytes,
                  &c->other_pid, &c->fp32_flops, &c->tf32_flops, &c->half_flops,
                  &c->bytes_per_second, &c->slowdown, &c->throttle_reasons, &c->exclusive,
                  &c->corrupts, &c->lost_after, &c->first_core, &c->last_core, &c->nvlinks,
                  &c->nvlink_down, &c->ecc_errors, &c->pcie_lanes, c->name) == 23;
}

static void load(void)
{
    const char *given = getenv("HWBENCH_SIMULATED_GPUS");
    if (!given)
        return;
    snprintf(folder, sizeof folder, "%s", given);
    counts_work = getenv("HWBENCH_COUNTING");

    char path[PATH_MAX];
    size_t size = MAX_CARDS * sizeof(Usage);
    snprintf(path, sizeof path, "%s/usage", folder);
    /* Never closed: closing any descriptor of a file drops the process's locks on it. */
    usage_file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (usage_file < 0 || ftruncate(usage_file, size) != 0)
        return;
    usage = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, usage_file, 0);
    if (usage == MAP_FAILED)
        return;

    snprintf(path, sizeof path, "%s/cards", folder);
    FILE *file = fopen(path, "r");
    if (!file)
        return;
    if (fscanf(file, "%d", &driver_version) == 1)
        while (card_count < MAX_CARDS && read_card(file, &table[card_count]))
            card_count++;
    fclose(file);
}

const Card *cards(int *count)
{
    pthread_once(&loaded, load);
    *count = card_count;
    return table;
}

const char *machine_folder(void)
{
    pthread_once(&loaded, load);
    return folder;
}

int cuda_driver_version(void)
{
    pthread_once(&loaded, load);
    return driver_version;
}

bool counting(void)
{
    pthread_once(&loaded, load);
    return counts_work;
}

double clock_hertz(const Card *card)
{
    return card->throttle_reasons ? BOOST_HERTZ / card->slowdown : BOOST_HERTZ;
}

double host_link_bytes_per_second(const Card *card)
{
    return 12e9 * (card ? card->pcie_lanes : PCIE_LANES) / PCIE_LANES;
}

const Card *first_slice(const Card *card)
{
    for (const Card *other = table; other < table + card_count; other++)
        if (other->parent == card - table)
            return other;
    return NULL;
}

bool is_lost(const Card *card)
{
    return card->lost_after >= 0 && usage[card - table].launches >= card->lost_after;
}

void count_launch(const Card *card)
{
    usage[card - table].launches++;
}

static struct flock lock_of(const void *entry)
{
    off_t offset = (const char *)entry - (const char *)usage;
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
}

bool open_context(const Card *card)
{
    int allowed = card->exclusive ? 1 : MAX_CONTEXTS;
    for (int n = 0; n < allowed && !has_context(card); n++) {
        atomic_size_t *entry = &usage[card - table].context_bytes[n];
        struct flock lock = lock_of(entry);
        if (fcntl(usage_file, F_SETLK, &lock) == 0) {
            *entry = 0;
            own_bytes[card - table] = entry;
        }
    }
    return has_context(card);
}

bool has_context(const Card *card)
{
    return own_bytes[card - table] != NULL;
}

int list_contexts(const Card *card, int pids[MAX_CONTEXTS], size_t bytes[MAX_CONTEXTS])
{
    int count = 0;
    for (int n = 0; n < MAX_CONTEXTS; n++) {
        atomic_size_t *entry = &usage[card - table].context_bytes[n];
        struct flock lock = lock_of(entry);
        if (entry == own_bytes[card - table])
            lock.l_pid = getpid();
        else if (!*entry || fcntl(usage_file, F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK)
            continue;
        pids[count] = lock.l_pid;
        bytes[count++] = *entry;
    }
    return count;
}

static size_t used_bytes(const Card *card)
{
    int pids[MAX_CONTEXTS];
    size_t bytes[MAX_CONTEXTS], used = card->taken_bytes;
    for (int n = list_contexts(card, pids, bytes); n-- > 0;)
        used += bytes[n];
    return used;
}

size_t free_bytes(const Card *card)
{
    size_t used = used_bytes(card);
    return used < card->memory_bytes ? card->memory_bytes - used : 0;
}

bool take_bytes(const Card *card, size_t bytes)
{
    if (counts_work)
        return true;
    if (bytes > card->memory_bytes)
        return false;
    /* Taking before looking keeps two processes from both getting the last of the memory. */
    *own_bytes[card - table] += bytes;
    if (used_bytes(card) <= card->memory_bytes)
        return true;
    return_bytes(card, bytes);
    return false;
}

void return_bytes(const Card *card, size_t bytes)
{
    if (!counts_work)
        *own_bytes[card - table] -= bytes;
}

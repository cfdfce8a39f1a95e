/* The simulated machine's cards, and the state that all of its processes share. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_CARDS 128
#define MAX_CONTEXTS 64 /* Processes that can use one card at once. */
#define BOOST_HERTZ 1.4e9
#define PCIE_LANES 16

/* A GPU, or a MIG slice of one. The columns are written by gpus.py. */
typedef struct {
    char uuid[64];
    char name[96];
    int parent; /* The index of a slice's card, or -1. */
    int major, minor;
    size_t memory_bytes;
    size_t taken_bytes; /* Held by the driver, and by processes outside the simulation. */
    int other_pid;      /* One such process, or 0. */
    double fp32_flops, tf32_flops, half_flops, bytes_per_second;
    double slowdown; /* Multiplies the time of all work. */
    unsigned throttle_reasons;
    int exclusive, corrupts;
    long lost_after; /* The launches after which it falls off the bus, or -1. */
    int first_core, last_core;
    int nvlinks, nvlink_down, ecc_errors, pcie_lanes;
} Card;

/* Returns the cards, slices last. There are none if HWBENCH_SIMULATED_GPUS is not set. */
const Card *cards(int *count);
const char *machine_folder(void);
int cuda_driver_version(void);
/* Whether work is being counted: memory has no limit, work takes no time, and rank 0 is alone. */
bool counting(void);
double clock_hertz(const Card *card);
double host_link_bytes_per_second(const Card *card);
const Card *first_slice(const Card *card);

bool is_lost(const Card *card);
void count_launch(const Card *card);

/* A context is one process's use of a card. It ends with the process, however that dies. */
bool open_context(const Card *card);
bool has_context(const Card *card);
int list_contexts(const Card *card, int pids[MAX_CONTEXTS], size_t bytes[MAX_CONTEXTS]);

size_t free_bytes(const Card *card);
bool take_bytes(const Card *card, size_t bytes);
void return_bytes(const Card *card, size_t bytes);

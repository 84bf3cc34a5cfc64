/* How many jobs one runner lets itself run, given its cores, its memory and what jobs have used. */
#pragma once

#include <stdint.h>

/* Starts as {0}, with `jobs` and `memory` set before use. */
typedef struct {
  uint64_t jobs, memory; /* the settings */
  uint64_t appetite;     /* what a job is expected to need; 0 until one has been measured */
  uint64_t shyness;      /* how many fewer jobs run, since one was killed */
} kiln__throttle;

/* At least 1. */
uint64_t kiln__throttle_width(const kiln__throttle *throttle);
void kiln__throttle_finished(kiln__throttle *throttle, uint64_t memory_used);
/* A job was killed while this many ran, itself included. */
void kiln__throttle_killed(kiln__throttle *throttle, uint64_t running);

/* Passes a command's output on to this process's own standard output and error as it comes, and
 * keeps a copy. The command gets a pseudo-terminal in place of a terminal, so that it still prints
 * in colour, and a pipe in place of anything else. If both streams lead to one file they share one
 * channel, which keeps their order.
 *
 *   copy  = chunk...
 *   chunk = [descriptor bytes]       these are wire items, and the descriptor is 1 or 2 */
#pragma once

#include "base/wire.h"

#include <pthread.h>

enum { KILN__CHANNELS_MAX = 2 };

/* The structure starts as zeros, or with `is_held` set. */
typedef struct {
  bool is_held;                    /* The output is only copied, and is not passed on. */
  int streams[KILN__CHANNELS_MAX]; /* the command's standard output and error */
  /* Channel N leads to descriptor N + 1. A reader is -1 if there is no such channel any more. */
  int readers[KILN__CHANNELS_MAX];
  pthread_mutex_t lock; /* It protects `readers`, and the fields below. */
  kiln__buffer copy;    /* It has failed if the output was too long to keep. */
  /* what an earlier start of the command has printed on each channel, and is yet to repeat */
  kiln__bytes repeated[KILN__CHANNELS_MAX];
  int error; /* the errno with which passing it on failed, or 0 */
} kiln__output;

/* Whether this process's standard output and error lead to one file. */
bool kiln__is_output_merged(void);
bool kiln__output_open(kiln__output *output);
/* Closes this process's copies of the command's streams. */
void kiln__output_close_streams(kiln__output *output);
/* Waits up to `seconds` for output, and passes on what there is. Returns false once every channel
 * has ended. Several threads may call this. */
bool kiln__output_relay(kiln__output *output, double seconds);
/* Appends what the copy has of each channel to that channel's buffer. It takes no lock. */
void kiln__output_join(const kiln__output *output, kiln__buffer printed[KILN__CHANNELS_MAX]);
/* Prepares for the command to start again. What it prints is not passed on for as long as that only
 * repeats its first output. */
void kiln__output_rewind(kiln__output *output);
/* Prints a copy. On failure the reason is in errno. */
bool kiln__output_replay(kiln__reader copy);
/* Returns the wait status to end with, if passing a command's output on has met this errno or 0.
 * The command could not know that its output was lost, so a success becomes a failure. */
int kiln__status_after_output(int status, int error);

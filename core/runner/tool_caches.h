/* Gives a job's steps the tool caches (store/tool_cache.h) that its plan declares. A tool finds its
 * cache through a variable, or through a link in the work folder. */
#pragma once

#include "runner/messages.h"

/* The tool caches that an attempt holds. It starts as zeros. */
typedef struct {
  kiln__buffer held;      /* an array of kiln__tool_cache */
  kiln__buffer variables; /* NAME=PATH texts, for the steps' environment */
} kiln__tool_caches;

/* Opens the job's tool caches, and makes their links in the folder `work`. Returns NULL, or else
 * the name of the one that failed, with the reason in errno. Either way the caller closes them. */
const char *kiln__tool_caches_open(kiln__tool_caches *caches, kiln__store *store,
                                   const kiln__job *job, const char *work);
void kiln__tool_caches_close(kiln__tool_caches *caches, kiln__store *store);

/* The pending queue holds the requests that wait to run, by descending priority and then by age. It
 * is a linked list with two indexes, so that adding or cancelling a request does not walk through
 * the many thousands that a large batch leaves waiting. */
#pragma once

#include "base/buffer.h"

#include <sys/queue.h>

/* Whatever is queued has a node as its first member. */
typedef struct kiln__node {
  TAILQ_ENTRY(kiln__node) link;
  double id, priority;
} kiln__node;

typedef TAILQ_HEAD(kiln__nodes, kiln__node) kiln__nodes;

/* Initialise it to zero, and then call TAILQ_INIT on `order`. */
typedef struct {
  kiln__nodes order;
  kiln__buffer levels; /* the last node of each priority in use, the highest priority first */
  void *by_id;         /* the root of a tsearch tree */
} kiln__pending;

/* A new node goes behind the others of its priority. A node that has run before goes ahead. */
void kiln__pending_add(kiln__pending *pending, kiln__node *node, bool is_new);
void kiln__pending_remove(kiln__pending *pending, kiln__node *node);
/* Returns NULL if no node has this id. */
kiln__node *kiln__pending_find(const kiln__pending *pending, double id);

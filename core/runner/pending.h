/* What waits to run, in order of priority and then of age. It is indexed, so that adding to or
 * cancelling in a backlog of many thousands does not mean walking through it. */
#pragma once

#include "base/buffer.h"

#include <sys/queue.h>

/* The first member of whatever waits. */
typedef struct kiln__place {
  TAILQ_ENTRY(kiln__place) link;
  double id, priority;
} kiln__place;

typedef TAILQ_HEAD(kiln__places, kiln__place) kiln__places;

/* Starts as {0}, with TAILQ_INIT for `order`. */
typedef struct {
  kiln__places order;
  kiln__buffer lasts; /* the last place of each priority, in order */
  void *by_id;        /* a tree of tsearch's */
} kiln__backlog;

/* What is new goes behind those of its priority; what has run already goes before them. */
void kiln__backlog_add(kiln__backlog *backlog, kiln__place *place, bool is_new);
void kiln__backlog_remove(kiln__backlog *backlog, kiln__place *place);
kiln__place *kiln__backlog_find(const kiln__backlog *backlog, double id);

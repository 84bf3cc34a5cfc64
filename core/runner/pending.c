#include "runner/pending.h"

#include <search.h>
#include <stdlib.h>

typedef struct {
  kiln__place *last;
} level;

static int compare_ids(const void *a, const void *b) {
  double left = ((const kiln__place *)a)->id, right = ((const kiln__place *)b)->id;
  return (left > right) - (left < right);
}

static level *levels(const kiln__backlog *backlog) {
  return (level *)backlog->lasts.at;
}

static size_t level_count(const kiln__backlog *backlog) {
  return backlog->lasts.size / sizeof(level);
}

/* How many of the priorities in use are above this one. */
static size_t rank_of(const kiln__backlog *backlog, double priority) {
  size_t low = 0;
  for (size_t high = level_count(backlog); low < high;) {
    size_t middle = (low + high) / 2;
    if (levels(backlog)[middle].last->priority > priority)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

static void insert_level(kiln__backlog *backlog, size_t rank, kiln__place *last) {
  if (!kiln__reserve(&backlog->lasts, sizeof(level))) exit(EXIT_FAILURE);
  level *at = levels(backlog) + rank;
  memmove(at + 1, at, (level_count(backlog) - rank) * sizeof *at);
  backlog->lasts.size += sizeof *at;
  at->last = last;
}

static void remove_level(kiln__backlog *backlog, size_t rank) {
  level *at = levels(backlog) + rank;
  backlog->lasts.size -= sizeof *at;
  memmove(at, at + 1, (level_count(backlog) - rank) * sizeof *at);
}

void kiln__backlog_add(kiln__backlog *backlog, kiln__place *place, bool is_new) {
  size_t rank = rank_of(backlog, place->priority);
  kiln__place *ahead = rank ? levels(backlog)[rank - 1].last : NULL;
  if (rank == level_count(backlog) || levels(backlog)[rank].last->priority != place->priority) {
    insert_level(backlog, rank, place);
  } else if (is_new) {
    ahead = levels(backlog)[rank].last;
    levels(backlog)[rank].last = place;
  }
  if (ahead)
    TAILQ_INSERT_AFTER(&backlog->order, ahead, place, link);
  else
    TAILQ_INSERT_HEAD(&backlog->order, place, link);
  if (!tsearch(place, &backlog->by_id, compare_ids)) exit(EXIT_FAILURE);
}

void kiln__backlog_remove(kiln__backlog *backlog, kiln__place *place) {
  size_t rank = rank_of(backlog, place->priority);
  kiln__place *ahead = TAILQ_PREV(place, kiln__places, link);
  if (levels(backlog)[rank].last == place) {
    if (ahead && ahead->priority == place->priority)
      levels(backlog)[rank].last = ahead;
    else
      remove_level(backlog, rank);
  }
  TAILQ_REMOVE(&backlog->order, place, link);
  tdelete(place, &backlog->by_id, compare_ids);
}

kiln__place *kiln__backlog_find(const kiln__backlog *backlog, double id) {
  kiln__place **node = tfind(&(kiln__place){.id = id}, &backlog->by_id, compare_ids);
  return node ? *node : NULL;
}

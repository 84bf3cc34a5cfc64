/* A priority queue over a linked list. A sorted array of levels finds where a node belongs. */
#include "runner/pending.h"

#include <search.h>
#include <stdlib.h>

/* The nodes that have one priority. */
typedef struct {
  kiln__node *last;
} level;

static int compare_ids(const void *a, const void *b) {
  double left = ((const kiln__node *)a)->id;
  double right = ((const kiln__node *)b)->id;
  return (left > right) - (left < right);
}

static level *levels(const kiln__pending *pending) {
  return (level *)pending->levels.at;
}

static size_t level_count(const kiln__pending *pending) {
  return pending->levels.size / sizeof(level);
}

/* Returns how many of the priorities in use are higher than `priority`. */
static size_t rank_of(const kiln__pending *pending, double priority) {
  size_t low = 0;
  for (size_t high = level_count(pending); low < high;) {
    size_t middle = (low + high) / 2;
    if (levels(pending)[middle].last->priority > priority)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

static void insert_level(kiln__pending *pending, size_t rank, kiln__node *last) {
  if (!kiln__reserve(&pending->levels, sizeof(level))) exit(EXIT_FAILURE);
  level *at = levels(pending) + rank;
  memmove(at + 1, at, (level_count(pending) - rank) * sizeof *at);
  pending->levels.size += sizeof *at;
  at->last = last;
}

static void remove_level(kiln__pending *pending, size_t rank) {
  level *at = levels(pending) + rank;
  pending->levels.size -= sizeof *at;
  memmove(at, at + 1, (level_count(pending) - rank) * sizeof *at);
}

void kiln__pending_add(kiln__pending *pending, kiln__node *node, bool is_new) {
  size_t rank = rank_of(pending, node->priority);
  kiln__node *ahead = rank ? levels(pending)[rank - 1].last : NULL;
  if (rank == level_count(pending) || levels(pending)[rank].last->priority != node->priority) {
    insert_level(pending, rank, node);
  } else if (is_new) {
    ahead = levels(pending)[rank].last;
    levels(pending)[rank].last = node;
  }
  if (ahead)
    TAILQ_INSERT_AFTER(&pending->order, ahead, node, link);
  else
    TAILQ_INSERT_HEAD(&pending->order, node, link);
  if (!tsearch(node, &pending->by_id, compare_ids)) exit(EXIT_FAILURE);
}

void kiln__pending_remove(kiln__pending *pending, kiln__node *node) {
  size_t rank = rank_of(pending, node->priority);
  kiln__node *ahead = TAILQ_PREV(node, kiln__nodes, link);
  if (levels(pending)[rank].last == node) {
    if (ahead && ahead->priority == node->priority)
      levels(pending)[rank].last = ahead;
    else
      remove_level(pending, rank);
  }
  TAILQ_REMOVE(&pending->order, node, link);
  tdelete(node, &pending->by_id, compare_ids);
}

kiln__node *kiln__pending_find(const kiln__pending *pending, double id) {
  kiln__node **found = tfind(&(kiln__node){.id = id}, &pending->by_id, compare_ids);
  return found ? *found : NULL;
}

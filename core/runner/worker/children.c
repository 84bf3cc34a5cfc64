/* Starts, chooses and ends child workers. Each child is a call in the supervisor's list, whose
 * `server` is its parent. */
#include "runner/worker/children.h"

#include "base/clock.h"
#include "runner/uv_helpers.h"

enum { CHILDREN_MAX = 32 }; /* how many child workers are kept */
/* When there are too many children, each second that a child took to load keeps it this many
 * seconds longer. */
enum { COST_WEIGHT = 100 };

static kiln__call *first_served_by(const kiln__call *server) {
  KILN__FOR_EACH_CALL() {
    if (call->server == server) return call;
  }
  return NULL;
}

static void return_to_root(kiln__call *call) {
  call->server = NULL;
  call->preloads = call->request.preloads;
}

// NOLINTNEXTLINE(misc-no-recursion)
void kiln__release_calls(kiln__call *server, bool can_skip) {
  server->child->is_retired = !can_skip;
  for (kiln__call *call = first_served_by(server); call; call = first_served_by(server)) {
    kiln__kill_step(call);
    if (call->child) {
      kiln__release_calls(call, can_skip);
      kiln__free_call(call);
    } else if (call->stage == KILN__QUEUED && can_skip) {
      return_to_root(call);
    } else if (call->stage == KILN__QUEUED) {
      call->server = server->server;
      call->preloads = (kiln__reader){0};
    } else {
      kiln__fail_call(call, KILN__KILLED_OUTCOME, "", &(kiln__buffer){0});
    }
  }
}

void kiln__kill_child(kiln__call *server) {
  server->cancelled = true;
  kiln__release_calls(server, server->child->is_tombstone);
  kiln__kill_step(server);
}

static kiln__call *find_child(const kiln__call *server, kiln__digest preload) {
  KILN__FOR_EACH_CALL() {
    const kiln__child *child = call->child;
    bool is_open = child && !child->is_retired && call->server == server;
    if (is_open && kiln__same(child->preload, preload)) return call;
  }
  return NULL;
}

/* Queues the start of a child of the worker that a call has come to. Returns NULL on failure. */
static kiln__call *add_child(const kiln__call *call, const char *text) {
  kiln__call *added = kiln__new_call();
  kiln__child *child = kiln__allocate(sizeof *child);
  added->child = child;
  added->server = call->server;
  child->born = kiln__now();
  child->preload = kiln__hash(kiln__text(text));
  if (kiln__worker_prepare_child(&child->worker, &kiln__supervisor.store,
                                 kiln__view(&call->message), text, &child->fields))
    return added;
  kiln__free_call(added);
  return NULL;
}

bool kiln__is_child_current(kiln__call *server, const kiln__call *call) {
  return server->number > call->number || kiln__worker_update_manifest(kiln__worker_of(server));
}

void kiln__descend(kiln__call *call) {
  const char *text = kiln__take_text(&call->preloads);
  kiln__call *next = find_child(call->server, kiln__hash(kiln__text(text)));
  if (next && next->child->is_tombstone && !kiln__is_child_current(next, call)) {
    next->child->is_retired = true;
    next = NULL;
  }
  if (!next) next = add_child(call, text);
  if (!next) return;
  next->child->last_use = kiln__now();
  if (!next->child->is_tombstone) call->server = next;
}

void kiln__leave_stale_child(kiln__call *call) {
  call->server->child->is_retired = true;
  return_to_root(call);
}

static double worth_of(const kiln__child *child) {
  return child->last_use + COST_WEIGHT * child->cost;
}

void kiln__note_child_ready(kiln__call *server) {
  server->child->cost = kiln__now() - server->child->born;
  kiln__process_tree_note_ready(&kiln__supervisor.worker.tree, server->pid);
  for (kiln__call *above = server->server; above; above = above->server) {
    if (!kiln__worker_has_changed_folder(kiln__worker_of(above))) continue;
    above->child->is_tombstone = true;
    kiln__kill_child(above);
    return;
  }
}

/* Whether any call could still come to a child worker. */
static bool is_reachable(const kiln__call *server) {
  while (server && !server->child->is_retired) server = server->server;
  return !server;
}

kiln__call *kiln__unwanted_child(void) {
  kiln__call *least = NULL;
  size_t count = 0;
  KILN__FOR_EACH_CALL() {
    const kiln__child *child = call->child;
    bool is_alive = call->stage == KILN__RUNNING && !call->cancelled;
    if (!child || !(is_alive || call->stage == KILN__BURIED)) continue;
    count++;
    if (first_served_by(call)) continue;
    if (!is_reachable(call) || (is_alive && child->worker.state != KILN__READY)) return call;
    if (!least || worth_of(child) < worth_of(least->child)) least = call;
  }
  return count > CHILDREN_MAX ? least : NULL;
}

kiln__call *kiln__first_child_of_root(void) {
  KILN__FOR_EACH_CALL() {
    if (call->child && !call->server) return call;
  }
  return NULL;
}

/* Schedules requests onto job processes. */
#include "runner/queue.h"

#include "base/clock.h"
#include "runner/child.h"
#include "runner/uv_helpers.h"

#include <malloc.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum {
  RETRIES_MAX = 2,            /* for a job that was killed */
  FAST_POLL_MILLISECONDS = 1, /* while this queue gathers a group, or has reserved a slot */
  SLOW_POLL_MILLISECONDS = 10,
  TRIM_REQUESTS = 100, /* The heap is trimmed at most once for this many. */
};

/* A waiting request is looked up at least this often, since the presence filter may be wrong. */
static const double LOOKUP_SECONDS = 0.1;

/* A request that needs company, for a group or to repay a prerequisite, waits until no more have
 * come for QUIET_SECONDS, but no longer than GATHER_SECONDS in all. Once another request has
 * followed it, a batch is under way, and the pause may last BATCH_QUIET_SECONDS. A host takes some
 * milliseconds to submit a large kernel, and a batch that is cut short is divided unevenly. */
static const double QUIET_SECONDS = 0.005;
static const double BATCH_QUIET_SECONDS = 0.02;
static const double GATHER_SECONDS = 0.15;

/* A cancelled member may be the one that keeps its unit from ending. So the unit goes on only for
 * as long again as it has run, or for this long if that is more. The others then start anew. */
static const double CANCEL_GRACE_SECONDS = 1;

/* Each member's steps read the whole unit's outputs, and a unit's memory grows with its files. */
enum { MEMBERS_MAX = 64, GROUP_BYTES_MAX = 2 << 20 };

typedef struct request_group request_group;

/* A submitted job, together with the prerequisite of its shortcut if that is to be built first. */
typedef struct {
  kiln__node node;
  kiln__queue *queue;
  kiln__job first, main;
  const kiln__job *next; /* whichever of the two jobs is to run next */
  unsigned kills;        /* how often its job has been killed */
  uint64_t arrival;      /* the queue's `arrivals` when the request came */
  uint64_t started;      /* the queue's `arrivals` when its job last started */
  double looked_up_at;
  bool cancelled;
  kiln__child *child;
  double arrived_at, started_at;
  bool may_group;       /* Its job has a unit, and no group has left it out. */
  kiln__digest unit_id; /* the hash of that unit's message */
  request_group *group; /* the group that is building it now, or NULL */
  char message[];       /* The two jobs point into this. */
} build_request;

/* The requests that one job process builds together. */
struct request_group {
  kiln__queue *queue;
  kiln__job unit;
  kiln__buffer jobs; /* what the process is sent */
  double stop_at;    /* when it is stopped because a member was cancelled, or 0 */
  bool is_stopped;
  size_t count;
  build_request *members[MEMBERS_MAX];
};

/* What came of trying to start a request. */
typedef enum {
  HANDLED,      /* It has started, has had its reply, or waits for one of this queue's jobs. */
  GROUPED,      /* It has started, and has taken other requests out of the queue with it. */
  KEY_LOCKED,   /* Another process is building its key. */
  GATHERING,    /* It waits briefly for more requests like it. */
  NEARLY_READY, /* It waits for a prerequisite that is expected to end soon. */
  NO_ROOM,      /* The throttle allows no more jobs. */
  NO_TOKEN,     /* make's jobserver allows no more jobs. */
  NO_SLOT,      /* Every slot of the store is leased. */
} start_result;

void kiln__queue_init(kiln__queue *queue, kiln__store *store, kiln__reply_sender *send_reply) {
  queue->store = queue->slots.store = queue->snapshot.store = store;
  queue->send_reply = send_reply;
  TAILQ_INIT(&queue->waiting.order);
  TAILQ_INIT(&queue->running);
  uv_timer_init(uv_default_loop(), &queue->retry);
  queue->retry.data = queue;
}

/* clang's analyser does not see that TAILQ_REMOVE takes a node out of its list. */
static build_request *head_of(const kiln__nodes *list) {
  return (build_request *)TAILQ_FIRST(list); // NOLINT(*-unix.Malloc)
}

static build_request *after(const build_request *request) {
  return (build_request *)TAILQ_NEXT(&request->node, link); // NOLINT(*-unix.Malloc)
}

/* Returns the key that a request is building, or is to build next. */
static kiln__digest next_key(const build_request *request) {
  return request->group ? request->main.key : request->next->key;
}

static bool has_key(const kiln__nodes *list, kiln__digest key) {
  for (const build_request *each = head_of(list); each; each = after(each))
    if (kiln__same(next_key(each), key)) return true;
  return false;
}

static void drop_waiting(build_request *request) {
  kiln__pending_remove(&request->queue->waiting, &request->node);
  free(request);
}

/* ---- Submitting and cancelling ---- */

static bool read_request(build_request *request, kiln__bytes message) {
  kiln__fields in = kiln__read_fields(message);
  request->node.id = kiln__take_number(kiln__field(&in, "id"));
  request->node.priority = kiln__take_number(kiln__field(&in, "priority"));
  if (!kiln__job_read(kiln__take_bytes(kiln__field(&in, "job")), &request->main)) return false;
  request->next = &request->main;
  if (kiln__has_field(&in, "first")) {
    if (!kiln__job_read(kiln__take_bytes(kiln__field(&in, "first")), &request->first)) return false;
    request->next = &request->first;
  }
  return !in.cursor.bad && !isnan(request->node.priority);
}

bool kiln__queue_submit(kiln__queue *queue, kiln__bytes message) {
  build_request *request = kiln__allocate(sizeof *request + message.size);
  queue->arrivals++;
  request->queue = queue;
  request->arrival = queue->arrivals;
  memcpy(request->message, message.at, message.size);
  if (!read_request(request, (kiln__bytes){request->message, message.size})) {
    free(request);
    return false;
  }
  request->arrived_at = kiln__now();
  request->may_group = request->main.group.unit.size > 0;
  if (request->may_group) request->unit_id = kiln__hash(request->main.group.unit);
  if (request->may_group || request->main.payback.min_waiting > 1)
    queue->company_at = request->arrived_at;
  kiln__snapshot_clear(&queue->snapshot);
  kiln__pending_add(&queue->waiting, &request->node, true);
  return true;
}

/* A cancelled job runs on for as long as any waiting request wants its key. */
static bool is_unwanted(const build_request *request) {
  return request->cancelled && !has_key(&request->queue->waiting.order, next_key(request));
}

/* Stops a group with unwanted members, if it is time. Returns true if that is yet to come. */
static bool stop_group_if_due(request_group *group) {
  const build_request *leader = group->members[0];
  double now = kiln__now();
  size_t unwanted = 0;
  for (size_t i = 0; i < group->count; i++) unwanted += is_unwanted(group->members[i]);
  if (!unwanted) return false;
  if (!group->stop_at) group->stop_at = now + fmax(CANCEL_GRACE_SECONDS, now - leader->started_at);
  if (unwanted < group->count && now < group->stop_at) return true;
  group->is_stopped = true;
  kiln__child_cancel(leader->child);
  return false;
}

/* Returns true if some job is to be stopped later. */
static bool stop_cancelled_jobs(kiln__queue *queue) {
  bool is_any_due = false;
  for (build_request *each = head_of(&queue->running); each; each = after(each)) {
    if (!each->group && is_unwanted(each)) kiln__child_cancel(each->child);
    if (each->group && each == each->group->members[0])
      is_any_due |= stop_group_if_due(each->group);
  }
  return is_any_due;
}

void kiln__queue_cancel(kiln__queue *queue, double id) {
  kiln__node *waiting = kiln__pending_find(&queue->waiting, id);
  if (waiting) drop_waiting((build_request *)waiting);
  for (build_request *each = head_of(&queue->running); each; each = after(each))
    if (each->node.id == id) each->cancelled = true;
}

void kiln__queue_cancel_all(kiln__queue *queue) {
  for (build_request *each = head_of(&queue->waiting.order), *next; each; each = next) {
    next = after(each);
    drop_waiting(each);
  }
  for (build_request *each = head_of(&queue->running); each; each = after(each))
    each->cancelled = true;
}

/* ---- When a job process ends ---- */

/* Moves on every request that waited for this prerequisite. Even if the prerequisite failed, it is
 * not tried again for them. */
static void finish_prerequisite(build_request *request) {
  for (build_request *each = head_of(&request->queue->waiting.order); each; each = after(each))
    if (kiln__same(each->next->key, request->first.key)) each->next = &each->main;
  request->next = &request->main;
}

static bool read_result(kiln__bytes message, kiln__reply *reply, kiln__entry *entry) {
  return kiln__reply_read(message, reply) && kiln__entry_read(reply->record, entry);
}

/* Updates what the queue knows about tracing and memory use. Returns true if a step was killed, or
 * if the job process died without replying. */
static bool learn_from_reply(kiln__queue *queue, kiln__bytes message) {
  kiln__reply reply;
  kiln__entry entry;
  if (!read_result(message, &reply, &entry)) {
    kiln__store_sweep(queue->store);
    return true;
  }
  if (reply.untraceable) queue->tracing = KILN__UNTRACEABLE;
  if (reply.compiled) kiln__throttle_finished(&queue->throttle, reply.memory);
  return entry.status == KILN__KILLED;
}

/* Sends the host a job's reply, or a failure if the job process did not write one. */
static void deliver(const build_request *request, kiln__bytes message) {
  kiln__reply reply;
  kiln__buffer failure = {0};
  if (!kiln__reply_read(message, &reply)) {
    kiln__reply_failure(&failure, &request->main, KILN__KILLED, "its job process was killed");
    message = kiln__view(&failure);
  }
  request->queue->send_reply("reply", request->node.id, message);
  kiln__buffer_free(&failure);
}

static bool is_uncached_failure(kiln__bytes message) {
  kiln__reply reply;
  kiln__entry entry;
  if (!read_result(message, &reply, &entry)) return true;
  return entry.status != KILN__BUILT && entry.source == KILN__UNCACHED;
}

static bool has_same_job(const build_request *a, const build_request *b) {
  return a->main.message.size == b->main.message.size &&
         memcmp(a->main.message.at, b->main.message.at, a->main.message.size) == 0;
}

/* Gives an uncached failure to the identical requests that wait. They would find no entry, and each
 * would wait out the same timeout in turn. A request that came after the job started must still
 * run, because an edit may have come in between. */
static void share_failure(const build_request *failed, kiln__bytes reply) {
  for (build_request *each = head_of(&failed->queue->waiting.order), *next; each; each = next) {
    next = after(each);
    if (each->arrival > failed->started || !has_same_job(each, failed)) continue;
    deliver(each, reply);
    drop_waiting(each);
  }
}

static void on_child_ended(void *context, kiln__bytes reply) {
  build_request *request = context;
  kiln__queue *queue = request->queue;
  bool was_killed = learn_from_reply(queue, reply);
  if (was_killed && !request->cancelled)
    kiln__throttle_killed(&queue->throttle, queue->running_count);
  TAILQ_REMOVE(&queue->running, &request->node, link);
  queue->running_count--;
  if (request->cancelled) {
    free(request);
  } else if (request->next == &request->first) {
    finish_prerequisite(request);
    kiln__pending_add(&queue->waiting, &request->node, false);
  } else if (was_killed && request->kills < RETRIES_MAX) {
    request->kills++;
    kiln__pending_add(&queue->waiting, &request->node, false);
  } else {
    deliver(request, reply);
    if (is_uncached_failure(reply)) share_failure(request, reply);
    free(request);
  }
  kiln__queue_dispatch(queue);
}

/* Delivers a member's reply. A member with none goes back to wait, and is then built alone, unless
 * its group was stopped for another member's sake. */
static void finish_member(build_request *member, kiln__bytes reply) {
  kiln__queue *queue = member->queue;
  TAILQ_REMOVE(&queue->running, &member->node, link);
  if (reply.size) learn_from_reply(queue, reply);
  if (member->cancelled) {
    free(member);
  } else if (reply.size) {
    deliver(member, reply);
    free(member);
  } else {
    member->may_group = member->group->is_stopped;
    member->group = NULL;
    kiln__pending_add(&queue->waiting, &member->node, false);
  }
}

static void on_group_ended(void *context, kiln__bytes replies) {
  request_group *group = context;
  kiln__queue *queue = group->queue;
  kiln__reader in = kiln__read(replies);
  if (!replies.size) kiln__store_sweep(queue->store); /* The process may have been killed. */
  queue->running_count--;
  queue->group_count--;
  for (size_t i = 0; i < group->count; i++) finish_member(group->members[i], kiln__take_bytes(&in));
  kiln__buffer_free(&group->jobs);
  free(group);
  kiln__queue_dispatch(queue);
}

/* ---- Starting jobs ---- */

/* A prerequisite's outputs may be large, so only the job that uses them verifies them. */
static kiln__bytes look_up(build_request *request, const kiln__job *job, kiln__buffer *room) {
  kiln__queue *queue = request->queue;
  kiln__query query = {.ignores_outputs = job == &request->first};
  return kiln__job_lookup(job, queue->tracing, &queue->snapshot, job->key, query, room);
}

/* A waiting request is considered often, and the presence filter spares most of those lookups. */
static bool is_worth_looking_up(const build_request *request) {
  const kiln__presence *filter = &request->queue->store->presence;
  if (kiln__now() - request->looked_up_at > LOOKUP_SECONDS) return true;
  if (kiln__presence_has(filter, request->main.key)) return true;
  return request->next == &request->first && kiln__presence_has(filter, request->first.key);
}

/* Replies and returns true if another job has built the request's key in the meantime. If another
 * job has built only the prerequisite, the request skips that. */
static bool reply_if_cached(build_request *request) {
  kiln__buffer room = {0}, reply = {0};
  request->looked_up_at = kiln__now();
  kiln__bytes record = look_up(request, &request->main, &room);
  if (record.size) {
    kiln__reply_write(&reply, &(kiln__reply){.record = record});
    deliver(request, kiln__view(&reply));
  } else if (request->next == &request->first && look_up(request, &request->first, &room).size) {
    request->next = &request->main;
  }
  kiln__buffer_free(&room);
  kiln__buffer_free(&reply);
  return record.size > 0;
}

/* A kiln inside another kiln's step runs one job at a time, in the slot of that step. */
static bool borrows_slot(const kiln__queue *queue) {
  return queue->tracing == KILN__TRACED_FROM_OUTSIDE;
}

static bool runs_alone(const build_request *request) {
  return request->kills || request->next->alone;
}

static bool has_room_for(const build_request *request) {
  const kiln__queue *queue = request->queue;
  if (queue->running_count == 0) return true;
  if (borrows_slot(queue) || runs_alone(request) || runs_alone(head_of(&queue->running)))
    return false;
  return queue->running_count < kiln__throttle_width(&queue->throttle);
}

/* Takes a make token, a slot and the build lock on a key. Returns HANDLED if it has them all. */
static start_result lease_for(build_request *request, kiln__digest key, kiln__slot_lease *lease) {
  kiln__queue *queue = request->queue;
  *lease = (kiln__slot_lease){.fd = -1};
  if (!has_room_for(request)) return NO_ROOM;
  if (!kiln__jobserver_fit(&queue->jobserver, queue->running_count + 1)) return NO_TOKEN;
  if (borrows_slot(queue)) return HANDLED;
  unsigned width = request->next->alone ? KILN__EXCLUSIVE : (unsigned)queue->throttle.jobs;
  kiln__grant grant = kiln__lease_slot(&queue->slots, width, key, lease);
  if (grant == KILN__KEY_LOCKED) return KEY_LOCKED;
  return grant == KILN__NO_SLOT ? NO_SLOT : HANDLED;
}

static void mark_running(build_request *request) {
  kiln__queue *queue = request->queue;
  kiln__pending_remove(&queue->waiting, &request->node);
  TAILQ_INSERT_TAIL(&queue->running, &request->node, link);
  request->started = queue->arrivals;
  request->started_at = kiln__now();
}

/* A group's notes go to its first member. */
static void pass_note(void *context, kiln__bytes note) {
  const build_request *request = context;
  request->queue->send_reply("note", request->node.id, note);
}

static void start(build_request *request, kiln__slot_lease lease) {
  kiln__queue *queue = request->queue;
  mark_running(request);
  queue->running_count++;
  request->child = kiln__child_start(queue->store, request->next, lease, queue->tracing,
                                     on_child_ended, request);
  kiln__child_hear_notes(request->child, pass_note, request);
}

static bool is_key_running(const build_request *request) {
  return has_key(&request->queue->running, request->next->key);
}

/* ---- Starting groups ---- */

/* Only tracing shows what a unit depends on. */
static bool can_group(const build_request *request) {
  if (!request->may_group || runs_alone(request)) return false;
  return kiln__is_traced(&request->main, request->queue->tracing);
}

static bool is_gathering(const build_request *request) {
  double now = kiln__now();
  double quiet = after(request) ? BATCH_QUIET_SECONDS : QUIET_SECONDS;
  return now - request->queue->company_at < quiet && now - request->arrived_at < GATHER_SECONDS;
}

/* Returns how many members a new group should have, so that the waiting requests that may group
 * are divided evenly among the slots that have no group yet. */
static size_t fair_group_size(const kiln__queue *queue) {
  uint64_t width = kiln__throttle_width(&queue->throttle);
  uint64_t groups = width > queue->group_count ? width - queue->group_count : 1;
  uint64_t waiting = 0;
  for (const build_request *each = head_of(&queue->waiting.order); each; each = after(each)) {
    if (can_group(each)) waiting++;
    if (waiting == groups * MEMBERS_MAX) break;
  }
  return (waiting + groups - 1) / groups;
}

/* Returns the next waiting request after `previous` that may share the leader's unit, or NULL. */
static build_request *next_mate(const build_request *leader, const build_request *previous) {
  for (build_request *each = after(previous); each; each = after(each)) {
    if (each->node.priority != leader->node.priority) break;
    bool is_mate = can_group(each) && kiln__same(each->unit_id, leader->unit_id);
    if (is_mate && !kiln__same(each->main.key, leader->main.key)) return each;
  }
  return NULL;
}

static bool has_member_with(const request_group *group, kiln__digest key) {
  for (size_t i = 0; i < group->count; i++)
    if (kiln__same(group->members[i]->main.key, key)) return true;
  return false;
}

static size_t bytes_in_unit(const build_request *request) {
  return kiln__rest(request->main.group.spec.files).size + request->main.group.text.size;
}

/* Adds the mates of a group's first member, each with its build lock, up to a fair size. */
static void add_mates(request_group *group, kiln__slot_lease lease) {
  kiln__queue *queue = group->queue;
  const build_request *leader = group->members[0];
  size_t size = fair_group_size(queue);
  size_t bytes = bytes_in_unit(leader);
  for (build_request *each = next_mate(leader, leader); each; each = next_mate(leader, each)) {
    if (group->count >= size || bytes + bytes_in_unit(each) > GROUP_BYTES_MAX) break;
    kiln__digest key = each->main.key;
    if (has_member_with(group, key) || has_key(&queue->running, key)) continue;
    if (!kiln__lock_key(&queue->slots, lease, key)) continue;
    group->members[group->count++] = each;
    bytes += bytes_in_unit(each);
  }
}

/* Starts a request with its mates, or by itself if none can join. `lease` has its key's lock. */
static void start_group(build_request *leader, kiln__slot_lease lease) {
  kiln__queue *queue = leader->queue;
  request_group *group = kiln__allocate(sizeof *group);
  group->queue = queue;
  group->members[group->count++] = leader;
  if (kiln__job_read(leader->main.group.unit, &group->unit)) add_mates(group, lease);
  if (group->count == 1) {
    free(group);
    leader->next = &leader->main;
    start(leader, lease);
    return;
  }
  for (size_t i = 0; i < group->count; i++) {
    mark_running(group->members[i]);
    group->members[i]->group = group;
    kiln__put_bytes(&group->jobs, group->members[i]->main.message);
  }
  queue->running_count++;
  queue->group_count++;
  leader->child = kiln__child_start_group(queue->store, &group->unit, kiln__view(&group->jobs),
                                          lease, on_group_ended, group);
  kiln__child_hear_notes(leader->child, pass_note, leader);
}

/* ---- Dispatching ---- */

static bool has_company(const build_request *request) {
  return next_mate(request, request) && fair_group_size(request->queue) > 1;
}

/* A request that starts with company skips the prerequisite of its own shortcut. */
static start_result try_start_group(build_request *request) {
  kiln__slot_lease lease;
  if (has_key(&request->queue->running, request->main.key)) return HANDLED;
  if (is_worth_looking_up(request) && reply_if_cached(request)) {
    drop_waiting(request);
    return HANDLED;
  }
  start_result result = lease_for(request, request->main.key, &lease);
  if (result != HANDLED) return result;
  start_group(request, lease);
  return GROUPED;
}

/* Starts a request without its prerequisite. Its job still takes the shortcut if it finds that the
 * prerequisite has been built. A request that cannot start now keeps its prerequisite. */
static start_result try_start_main(build_request *request) {
  kiln__slot_lease lease;
  if (has_key(&request->queue->running, request->main.key)) return HANDLED;
  request->next = &request->main;
  start_result result = lease_for(request, request->main.key, &lease);
  if (result == HANDLED)
    start(request, lease);
  else
    request->next = &request->first;
  return result;
}

/* Whether enough requests wait for this request's prerequisite to repay the time that it takes. */
static bool is_prerequisite_in_demand(const build_request *request) {
  uint64_t wanted = request->main.payback.min_waiting;
  uint64_t count = 0;
  const kiln__nodes *waiting = &request->queue->waiting.order;
  for (const build_request *each = head_of(waiting); each && count < wanted; each = after(each))
    if (kiln__same(each->next->key, request->first.key) && !can_group(each)) count++;
  /* A request that could group is here only because it has no company. */
  return count + can_group(request) >= wanted;
}

static start_result try_start(build_request *request) {
  kiln__queue *queue = request->queue;
  if (can_group(request) && is_gathering(request)) return GATHERING;
  if (can_group(request) && has_company(request)) return try_start_group(request);
  if (!kiln__takes_shortcut(&request->main, queue->tracing)) request->next = &request->main;
  if (is_key_running(request)) return HANDLED;
  if (is_worth_looking_up(request) && reply_if_cached(request)) {
    drop_waiting(request);
    return HANDLED;
  }
  if (is_key_running(request)) return HANDLED; /* The lookup may have skipped the prerequisite. */
  if (!has_room_for(request)) return NO_ROOM;
  if (request->next == &request->first && !is_prerequisite_in_demand(request))
    return is_gathering(request) ? GATHERING : try_start_main(request);
  kiln__slot_lease lease;
  start_result result = lease_for(request, request->next->key, &lease);
  if (result == HANDLED) start(request, lease);
  return result;
}

/* Whether a request's prerequisite is so nearly built that waiting for it is quicker. */
static bool is_worth_waiting(const build_request *request) {
  kiln__payback payback = request->main.payback;
  for (const build_request *each = head_of(&request->queue->running); each; each = after(each)) {
    if (!kiln__same(next_key(each), request->first.key)) continue;
    double left = each->started_at + payback.cost - kiln__now();
    return left > 0 && left < payback.saving;
  }
  return false;
}

/* Gives the slots that nothing else can use to requests whose prerequisites are still being built,
 * here or by another process. */
static start_result use_idle_slots(kiln__queue *queue) {
  start_result result = HANDLED;
  for (build_request *each = head_of(&queue->waiting.order), *next; each; each = next) {
    next = after(each);
    if (each->next != &each->first || (can_group(each) && has_company(each))) continue;
    if (!has_room_for(each)) return NO_ROOM;
    start_result last = is_worth_waiting(each) ? NEARLY_READY : try_start_main(each);
    if (last == NO_ROOM || last == NO_TOKEN || last == NO_SLOT) return last;
    if (last != HANDLED) result = last;
  }
  return result;
}

static kiln__bytes key_of(const build_request *request) {
  const kiln__job *job = request->may_group ? &request->main : request->next;
  return kiln__raw(&job->key);
}

/* malloc would keep the memory that a large batch has taken, for as long as the runner lives. */
static void trim_if_idle(kiln__queue *queue) {
  if (!kiln__queue_is_empty(queue) || queue->arrivals < queue->trimmed_at + TRIM_REQUESTS) return;
  queue->trimmed_at = queue->arrivals;
  malloc_trim(0);
}

static void on_retry(uv_timer_t *timer) {
  kiln__queue_dispatch(timer->data);
}

void kiln__queue_dispatch(kiln__queue *queue) {
  start_result last = HANDLED;
  kiln__map locked_keys = {0}; /* Each build lock is tested once, however many wait for it. */
  bool met_locked_key = false;
  bool has_job_to_stop = stop_cancelled_jobs(queue);
  for (build_request *each = head_of(&queue->waiting.order), *next; each; each = next) {
    next = after(each);
    if (kiln__map_find(&locked_keys, key_of(each))) continue;
    last = try_start(each);
    if (last == GROUPED) next = head_of(&queue->waiting.order);
    if (last == HANDLED || last == GROUPED) continue;
    if (last != KEY_LOCKED) break;
    kiln__map_add(&locked_keys, key_of(each), 0);
    met_locked_key = true;
  }
  kiln__map_free(&locked_keys);
  if (last == HANDLED || last == GROUPED || last == KEY_LOCKED) last = use_idle_slots(queue);
  if (last != NO_SLOT) kiln__drop_reservation(&queue->slots);
  kiln__jobserver_fit(&queue->jobserver, queue->running_count);
  trim_if_idle(queue);
  uv_timer_stop(&queue->retry);
  if (met_locked_key || has_job_to_stop || (last != HANDLED && last != NO_ROOM)) {
    bool is_urgent = last == GATHERING || queue->slots.has_reservation;
    uint64_t delay = is_urgent ? FAST_POLL_MILLISECONDS : SLOW_POLL_MILLISECONDS;
    uv_timer_start(&queue->retry, on_retry, delay, 0);
  }
}

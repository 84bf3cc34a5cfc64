/* Tests the runner's compile slots, build locks and throttle, and how a host reaps its runner. */
#include "test.h"

#include "base/spawn.h"
#include "runner/slots.h"
#include "runner/throttle.h"

#include <sys/wait.h>
#include <unistd.h>

static kiln__slots ours, theirs;

static void start_runners(void) {
  ours = theirs = (kiln__slots){.store = store};
}

static kiln__slot_lease granted(kiln__slots *slots, unsigned width, int key) {
  kiln__slot_lease lease;
  assert_int_equal(kiln__lease_slot(slots, width, key_of(key), &lease), KILN__GRANTED);
  assert_true(lease.fd >= 0);
  return lease;
}

static kiln__grant ask(kiln__slots *slots, unsigned width, int key) {
  kiln__slot_lease lease;
  kiln__grant grant = kiln__lease_slot(slots, width, key_of(key), &lease);
  if (grant == KILN__GRANTED) close(lease.fd);
  return grant;
}

/* Pretends that the slot's heartbeat was last seen to change long ago. */
static void let_time_pass(kiln__slots *slots, unsigned slot) {
  slots->heartbeats[slot].since -= 10;
}

TEST(slots_are_shared_and_end_with_their_lease) {
  start_runners();
  kiln__slot_lease first = granted(&ours, 2, 1);
  kiln__slot_lease second = granted(&theirs, 2, 2);
  assert_int_not_equal(first.slot, second.slot);
  assert_int_equal(ask(&ours, 2, 3), KILN__NO_SLOT);
  close(second.fd);
  assert_int_equal(ask(&ours, 2, 3), KILN__GRANTED);
  close(first.fd);
}

TEST(slots_are_all_taken_by_a_job_that_runs_alone) {
  start_runners();
  kiln__slot_lease other = granted(&theirs, 8, 1);
  assert_int_equal(ask(&ours, KILN__EXCLUSIVE, 2), KILN__NO_SLOT);
  assert_int_equal(ask(&theirs, 8, 3), KILN__NO_SLOT);
  close(other.fd);
  kiln__slot_lease alone = granted(&ours, KILN__EXCLUSIVE, 2);
  assert_int_equal(ask(&theirs, 8, 3), KILN__NO_SLOT);
  let_time_pass(&theirs, 2);
  assert_int_equal(ask(&theirs, 8, 3), KILN__NO_SLOT);
  let_time_pass(&theirs, 1);
  assert_int_equal(ask(&theirs, 8, 3), KILN__GRANTED);
  close(alone.fd);
}

TEST(slots_of_stopped_holders_do_not_block_a_job_that_runs_alone) {
  start_runners();
  kiln__slot_lease stopped = granted(&theirs, 2, 1);
  assert_int_equal(ask(&ours, KILN__EXCLUSIVE, 2), KILN__NO_SLOT);
  let_time_pass(&ours, stopped.slot);
  assert_int_equal(ask(&ours, KILN__EXCLUSIVE, 2), KILN__GRANTED);
  close(stopped.fd);
}

TEST(build_locks_give_a_key_to_one_job) {
  start_runners();
  kiln__slot_lease lease = granted(&theirs, 2, 1);
  assert_int_equal(ask(&ours, 2, 1), KILN__KEY_LOCKED);
  assert_int_equal(ask(&ours, 2, 2), KILN__GRANTED);
  close(lease.fd);
  assert_int_equal(ask(&ours, 2, 1), KILN__GRANTED);
}

TEST(slots_go_first_to_whoever_has_waited) {
  start_runners();
  kiln__slot_lease lease = granted(&theirs, 1, 1);
  assert_int_equal(ask(&ours, 1, 2), KILN__NO_SLOT);
  close(lease.fd);
  assert_int_equal(ask(&theirs, 1, 3), KILN__NO_SLOT);
  assert_int_equal(ask(&ours, 1, 2), KILN__GRANTED);
  assert_int_equal(ask(&theirs, 1, 3), KILN__GRANTED);
}

TEST(slots_ignore_a_holder_only_when_its_heartbeat_stops) {
  start_runners();
  kiln__slot_lease lease = granted(&theirs, 1, 1);
  assert_int_equal(ask(&ours, 1, 1), KILN__KEY_LOCKED);
  let_time_pass(&ours, lease.slot);
  kiln__heartbeat(lease);
  assert_int_equal(ask(&ours, 1, 1), KILN__KEY_LOCKED);
  let_time_pass(&ours, lease.slot);
  assert_int_equal(ask(&ours, 1, 1), KILN__GRANTED);
  close(lease.fd);
}

TEST(throttle_fits_jobs_to_memory) {
  kiln__throttle throttle = {.jobs = 8, .memory = 400 << 20};
  assert_int_equal(kiln__throttle_width(&throttle), 1);
  kiln__throttle_finished(&throttle, 100 << 20);
  assert_int_equal(kiln__throttle_width(&throttle), 4);
  kiln__throttle_finished(&throttle, 1 << 20);
  assert_int_equal(kiln__throttle_width(&throttle), 4);
  for (int i = 0; i < 100; i++) kiln__throttle_finished(&throttle, 1 << 20);
  assert_int_equal(kiln__throttle_width(&throttle), 8);
}

TEST(throttle_halves_after_a_kill_and_then_recovers) {
  kiln__throttle throttle = {.jobs = 8, .memory = UINT64_MAX};
  kiln__throttle_killed(&throttle, 8);
  assert_int_equal(kiln__throttle_width(&throttle), 4);
  kiln__throttle_finished(&throttle, 1);
  assert_int_equal(kiln__throttle_width(&throttle), 5);
  kiln__throttle_killed(&throttle, 1);
  throttle.jobs = 2;
  assert_int_equal(kiln__throttle_width(&throttle), 1);
}

TEST(reaping_spares_a_child_of_the_host_that_has_the_same_pid) {
  kiln__spawned runner, hosts_own;
  int status;
  assert_true(kiln__spawn(&runner, (const char *[]){"/bin/true", NULL}, -1));
  assert_int_equal(waitpid(runner.pid, NULL, 0), runner.pid);
  assert_true(kiln__spawn(&hosts_own, (const char *[]){"/bin/true", NULL}, -1));
  runner.pid = hosts_own.pid;
  kiln__reap(&runner, 0);
  assert_int_equal(waitpid(hosts_own.pid, &status, 0), hosts_own.pid);
  assert_int_equal(status, 0);
  kiln__disown(&hosts_own);
}

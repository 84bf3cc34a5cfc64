#include "runner/worker/ancestry.h"

#include "base/procfs.h"
#include "tracer/descendants.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
  pid_t pid, branch;
} member;

static member *first_of(const kiln__lineage *lineage) {
  return (member *)lineage->members.at;
}

static size_t count_of(const kiln__lineage *lineage) {
  return lineage->members.size / sizeof(member);
}

static member *find(const kiln__lineage *lineage, pid_t pid) {
  for (size_t i = 0; i < count_of(lineage); i++)
    if (first_of(lineage)[i].pid == pid) return &first_of(lineage)[i];
  return NULL;
}

static void strike_off(kiln__lineage *lineage, member *gone) {
  *gone = first_of(lineage)[count_of(lineage) - 1];
  lineage->members.size -= sizeof *gone;
}

static bool is_process(pid_t pid) {
  return syscall(SYS_tgkill, pid, pid, 0) == 0;
}

static pid_t enrol(kiln__lineage *lineage, pid_t pid, pid_t makers_branch) {
  member added = {pid, makers_branch};
  if (makers_branch == KILN__TRUNK && lineage->is_ready && is_process(pid))
    added.branch = lineage->newest_branch = pid;
  kiln__append(&lineage->members, &added, sizeof added);
  if (lineage->members.failed) exit(EXIT_FAILURE);
  return added.branch;
}

/* A child may be seen before its birth is. Its maker is then still held in that event, so /proc has
 * it right, unless the maker was killed there. */
pid_t kiln__branch_of(kiln__lineage *lineage, pid_t pid) {
  const member *known = find(lineage, pid);
  if (known) return known->branch;
  if (pid == lineage->worker) return KILN__TRUNK;
  pid_t maker = kiln__maker_of(pid);
  if (maker == getpid()) return enrol(lineage, pid, KILN__FELLED);
  known = find(lineage, maker);
  return enrol(lineage, pid, known ? known->branch : KILN__TRUNK);
}

void kiln__lineage_update(kiln__lineage *lineage, pid_t pid, pid_t born) {
  pid_t branch = kiln__branch_of(lineage, pid);
  if (born && !find(lineage, born) && kiln__is_in_charge_of(born)) enrol(lineage, born, branch);
  member *known = find(lineage, pid);
  if (known && !kiln__is_in_charge_of(pid))
    strike_off(lineage, known);
  else if (branch == KILN__FELLED)
    kill(pid, SIGKILL);
}

/* A thread that calls exec vanishes with no event, so some of these ids are no longer ours. */
void kiln__fell(kiln__lineage *lineage, pid_t branch) {
  for (size_t i = count_of(lineage); i-- > 0;) {
    member *each = &first_of(lineage)[i];
    if (each->branch != branch) continue;
    each->branch = KILN__FELLED;
    if (kiln__is_in_charge_of(each->pid))
      kill(each->pid, SIGKILL);
    else
      strike_off(lineage, each);
  }
}

/* Reads a job's list of tool caches. messages.h has the grammar. */
#include "runner/tool_caches.h"

#include "store/tool_cache.h"

#include <unistd.h>

/* One tool cache may take one part in this many of the store's limit on bytes. Without a bound of
 * its own, a folder that is in constant use would grow until it had evicted every entry. */
enum { SHARE = 4 };

static bool make_link(const char *work, const char *name, const char *target) {
  kiln__path link;
  kiln__join(link, work, name);
  return kiln__make_parents(link, 0777) && symlink(target, link) == 0;
}

const char *kiln__tool_caches_open(kiln__tool_caches *caches, kiln__store *store,
                                   const kiln__job *job, const char *work) {
  for (kiln__reader list = job->tool_caches; kiln__more(&list);) {
    kiln__path text;
    kiln__reader in = kiln__take_list(&list);
    kiln__tool_cache cache = {.max_bytes = job->bounds.bytes / SHARE};
    cache.name = kiln__take_text(&in);
    cache.identity = kiln__take_digest(&in);
    cache.is_shared = kiln__take_bytes(&in).size > 0;
    const char *variable = kiln__take_text(&in);
    const char *link = kiln__take_text(&in);
    if (!kiln__reserve(&caches->held, sizeof cache) || !kiln__tool_cache_open(store, &cache))
      return cache.name;
    kiln__append(&caches->held, &cache, sizeof cache);
    if (variable[0])
      kiln__put_text(&caches->variables, kiln__format(text, "%s=%s", variable, cache.path));
    if (caches->variables.failed || (link[0] && !make_link(work, link, cache.path)))
      return cache.name;
  }
  return NULL;
}

void kiln__tool_caches_close(kiln__tool_caches *caches, kiln__store *store) {
  kiln__tool_cache *held = (kiln__tool_cache *)caches->held.at;
  for (size_t i = 0; i < caches->held.size / sizeof *held; i++)
    kiln__tool_cache_close(store, &held[i]);
  kiln__buffer_free(&caches->held);
  kiln__buffer_free(&caches->variables);
}

/* Fuzzes the parser of ld.so.cache. */
#include "fuzz.h"

#include "deps/ldcache.h"

static const char NAMES[] = "liba.so\0libb.so";

bool parse(kiln__bytes input) {
  kiln__bytes names = {NAMES, sizeof NAMES};
  kiln__digest digest = kiln__hash_ldcache(input, names);
  require(kiln__same(digest, kiln__hash_ldcache(input, names)));
  return !kiln__same(digest, kiln__hash_ldcache(input, kiln__text("")));
}

/* The seed has a header, one entry, and that entry's name and path. */
void put_seed(kiln__buffer *out) {
  static const char MAGIC[] = "glibc-ld.so.cache1.1", STRINGS[] = "liba.so\0/lib/liba.so";
  const uint32_t header[7] = {1}, entry[6] = {3, 72, 80};
  kiln__append(out, MAGIC, strlen(MAGIC));
  kiln__append(out, header, sizeof header);
  kiln__append(out, entry, sizeof entry);
  kiln__append(out, STRINGS, sizeof STRINGS);
}

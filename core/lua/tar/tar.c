/* Reads and writes tar files through libarchive. */
#include "lua/tar/tar.h"

#include <archive.h>
#include <archive_entry.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK_SIZE = 512, MEMBER_MODE = 0644 };

struct kiln__tar {
  struct archive *archive;
  bool has_failed;
};

static kiln__tar *wrap(struct archive *archive) {
  if (!archive) return NULL;
  kiln__tar *tar = malloc(sizeof *tar);
  if (!tar) {
    archive_free(archive);
    return NULL;
  }
  *tar = (kiln__tar){.archive = archive};
  return tar;
}

kiln__tar *kiln__tar_open(FILE *file) {
  kiln__tar *reader = wrap(archive_read_new());
  if (!reader) return NULL;
  reader->has_failed =
      archive_read_support_format_tar(reader->archive) != ARCHIVE_OK ||
      archive_read_open_fd(reader->archive, fileno(file), BLOCK_SIZE) != ARCHIVE_OK;
  return reader;
}

kiln__tar *kiln__tar_create(const char *path) {
  kiln__tar *writer = wrap(archive_write_new());
  if (!writer) return NULL;
  writer->has_failed = archive_write_set_format_ustar(writer->archive) != ARCHIVE_OK ||
                       archive_write_open_filename(writer->archive, path) != ARCHIVE_OK;
  return writer;
}

void kiln__tar_free(kiln__tar *tar) {
  archive_free(tar->archive);
  free(tar);
}

const char *kiln__tar_error(const kiln__tar *tar) {
  if (!tar->has_failed) return NULL;
  const char *reason = archive_error_string(tar->archive);
  return reason ? reason : "libarchive cannot say why";
}

bool kiln__tar_next(kiln__tar *reader, kiln__tar_member *member) {
  if (reader->has_failed) return false;
  struct archive_entry *header = NULL;
  int status = ARCHIVE_OK;
  do status = archive_read_next_header(reader->archive, &header);
  while (status == ARCHIVE_OK && archive_entry_filetype(header) == AE_IFDIR);
  if (status != ARCHIVE_OK) {
    reader->has_failed = status != ARCHIVE_EOF;
    return false;
  }
  const char *name = archive_entry_pathname(header);
  *member = (kiln__tar_member){
      .name = name ? name : "",
      .offset = archive_filter_bytes(reader->archive, 0),
      .size = archive_entry_size(header),
      .is_file = archive_entry_filetype(header) == AE_IFREG,
  };
  return true;
}

size_t kiln__tar_read(FILE *file, int64_t offset, char *buffer, size_t size) {
  ssize_t count = pread(fileno(file), buffer, size, offset);
  return count < 0 ? 0 : (size_t)count;
}

static bool write_header(struct archive *archive, const char *name, size_t size) {
  struct archive_entry *header = archive_entry_new();
  if (!header) return false;
  archive_entry_set_pathname(header, name);
  archive_entry_set_size(header, (la_int64_t)size);
  archive_entry_set_mode(header, AE_IFREG | MEMBER_MODE);
  archive_entry_set_mtime(header, time(NULL), 0);
  bool ok = archive_write_header(archive, header) == ARCHIVE_OK;
  archive_entry_free(header);
  return ok;
}

bool kiln__tar_add(kiln__tar *writer, const char *name, const char *content, size_t size) {
  if (writer->has_failed) return false;
  writer->has_failed = !write_header(writer->archive, name, size) ||
                       archive_write_data(writer->archive, content, size) != (la_ssize_t)size;
  return !writer->has_failed;
}

bool kiln__tar_finish(kiln__tar *writer) {
  if (writer->has_failed) return false;
  writer->has_failed = archive_write_close(writer->archive) != ARCHIVE_OK;
  return !writer->has_failed;
}

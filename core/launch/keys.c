/* Writes down the traits of arguments, as keys.h describes. */
#include "launch/keys.h"

#include <float.h>
#include <math.h>

/* lua/kiln/kernel/jit/classes.lua specialises on multiples of this. */
enum { ALIGNMENT = 16 };

/* The flags of a number. An address has the first two as well. */
enum { IS_ZERO = 1, IS_MULTIPLE = 2, IS_ONE = 4, FITS_32_BITS = 8, FITS_63_BITS = 16 };
/* The flags of a tensor, beside those of its address and those in keys.h. */
enum { IS_ELEMENT_ALIGNED = 16, HAS_NO_SHAPE = 32 };

static int address_flags(uint64_t address) {
  return (address == 0 ? IS_ZERO : 0) | (address % ALIGNMENT == 0 ? IS_MULTIPLE : 0);
}

static uint8_t number_flags(const kiln__argument *number) {
  if (number->form == KILN__REAL) {
    double real = number->word.wide;
    bool is_narrow = fabs(real) <= FLT_MAX;
    return (real == 0 ? IS_ZERO : 0) | (real == 1 ? IS_ONE : 0) | (is_narrow ? FITS_32_BITS : 0);
  }
  int64_t integer = (int64_t)number->word.integer;
  int flags = address_flags(number->word.integer) | (integer == 1 ? IS_ONE : 0);
  if (number->form == KILN__UNSIGNED) return (uint8_t)flags;
  bool is_narrow = integer >= INT32_MIN && integer <= INT32_MAX;
  return (uint8_t)(flags | FITS_63_BITS | (is_narrow ? FITS_32_BITS : 0));
}

bool kiln__key_number(kiln__key *key, kiln__record record, bool is_exact,
                      const kiln__argument *number) {
  record.flags = number_flags(number);
  if (!kiln__key_record(key, &record)) return false;
  return !is_exact || kiln__key_bytes(key, &number->word, sizeof number->word);
}

bool kiln__key_text(kiln__key *key, kiln__record record, const char *text, size_t size) {
  return kiln__key_record(key, &record) && kiln__key_bytes(key, &size, sizeof size) &&
         kiln__key_bytes(key, text, size);
}

bool kiln__key_address(kiln__key *key, kiln__record record, uint64_t address,
                       kiln__argument *argument) {
  *argument = (kiln__argument){KILN__ADDRESS, {.integer = address}};
  record.flags |= (uint8_t)address_flags(address);
  return kiln__key_record(key, &record);
}

bool kiln__key_tensor(kiln__key *key, kiln__record record, const dl_tensor *tensor,
                      kiln__argument *argument) {
  uint64_t address = (uintptr_t)tensor->data + tensor->byte_offset;
  unsigned element_size = tensor->type.bits / 8U;
  if (tensor->type.code == DL_OTHER || tensor->type.lanes != 1 || !element_size) return false;
  if ((address & (element_size - 1)) == 0) record.flags |= IS_ELEMENT_ALIGNED;
  if (tensor->rank == 0) record.flags |= HAS_NO_SHAPE;
  record.code = tensor->type.code;
  record.bits = tensor->type.bits;
  record.device_type = (int16_t)tensor->device_type;
  record.device_id = (int16_t)tensor->device_id;
  return record.device_type == tensor->device_type && record.device_id == tensor->device_id &&
         kiln__key_address(key, record, address, argument);
}

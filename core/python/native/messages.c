/* Packs Python's values into kiln_values and reads them back, as messages.h describes. */
#include "messages.h"

#include <math.h>
#include <string.h>

enum { DEPTH_MAX = 30 };

static const char MARK[] = "\0mark", FORM[] = "\0form";
static const char ANY_BYTES[] = "surrogateescape";

PyTypeObject *kiln__value_type, *kiln__message_type;

typedef kiln__message_object message;

typedef struct kiln__item_block {
  struct kiln__item_block *next;
  kiln_value items[];
} block;

/* Packing: a function that fails returns false or NULL, with an exception set ***************** */

static bool pack(message *self, PyObject *object, kiln_value *packed, bool has_forms, int depth);

static kiln_value *new_items(message *self, size_t count) {
  block *made = PyMem_Malloc(sizeof *made + count * sizeof *made->items);
  if (!made) {
    PyErr_NoMemory();
    return NULL;
  }
  made->next = self->blocks;
  self->blocks = made;
  return made->items;
}

static kiln_value as_text(const char *text, size_t size) {
  return (kiln_value){.type = KILN_TEXT, .size = size, .text = text};
}

static bool is_text(const kiln_value *value, const char *text, size_t size) {
  return value->type == KILN_TEXT && value->size == size && memcmp(value->text, text, size) == 0;
}

static bool pack_bytes(message *self, PyObject *bytes, kiln_value *packed) {
  *packed = as_text(PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes));
  return PyList_Append(self->kept, bytes) == 0;
}

/* A string is not copied, unless it holds bytes that are not UTF-8. */
static bool pack_string(message *self, PyObject *string, kiln_value *packed) {
  Py_ssize_t size;
  const char *text = PyUnicode_AsUTF8AndSize(string, &size);
  if (text) {
    *packed = as_text(text, (size_t)size);
    return PyList_Append(self->kept, string) == 0;
  }
  PyErr_Clear();
  PyObject *bytes = PyUnicode_AsEncodedString(string, "utf-8", ANY_BYTES);
  bool ok = bytes && pack_bytes(self, bytes, packed);
  Py_XDECREF(bytes);
  return ok;
}

/* Returns false, with no exception, if the integer does not fit in an int64_t. */
static bool pack_integer(PyObject *integer, kiln_value *packed) {
  int overflow;
  *packed = (kiln_value){.type = PyBool_Check(integer) ? KILN_BOOLEAN : KILN_INTEGER,
                         .integer = PyLong_AsLongLongAndOverflow(integer, &overflow)};
  return !overflow;
}

/* What Lua would lose of the items of a container, for its form. */
typedef enum { NOTHING_LOST, LOST_NONE, LOST_FLOAT, LOST_BYTES } loss;

static loss loss_of(PyObject *object, const kiln_value *packed) {
  if (packed->type == KILN_NIL) return LOST_NONE;
  if (packed->type == KILN_TEXT && PyBytes_Check(object)) return LOST_BYTES;
  bool is_finite = packed->type == KILN_NUMBER && isfinite(packed->number);
  return is_finite && packed->number == trunc(packed->number) ? LOST_FLOAT : NOTHING_LOST;
}

/* A list, tuple or dictionary while it is packed. */
typedef struct {
  const char *kind;  /* "list", "tuple" or "dict" */
  PyObject *keys;    /* A dictionary's keys, or NULL. */
  PyObject *objects; /* The items. This is a copy, because `_replace` may run any code. */
  size_t count;
  kiln_value *items; /* Each item, which in a dictionary follows its key. */
} container;

static kiln_value *item_of(const container *from, size_t i) {
  return from->keys ? &from->items[2 * i + 1] : &from->items[i];
}

static kiln_value key_of(const container *from, size_t i) {
  return from->keys ? from->items[2 * i] : (kiln_value){KILN_INTEGER, .integer = (int64_t)i + 1};
}

static loss loss_at(const container *from, size_t i) {
  return loss_of(PyTuple_GetItem(from->objects, (Py_ssize_t)i), item_of(from, i));
}

/* Whether the keys are 1, 2, 3 and so on, so that Lua would give the table back as a list. */
static bool is_sequence(const container *from) {
  for (size_t i = 0; i < from->count; i++) {
    kiln_value key = key_of(from, i);
    double position = key.type == KILN_NUMBER ? key.number : (double)key.integer;
    if (position < 1 || position > (double)from->count || position != trunc(position)) return false;
  }
  return true;
}

static bool needs_form(const container *from) {
  if (from->keys ? is_sequence(from) : strcmp(from->kind, "list") != 0) return true;
  for (size_t i = 0; i < from->count; i++)
    if (loss_at(from, i) != NOTHING_LOST) return true;
  return false;
}

/* Packs a container as a table with a form, which the class Data in _values.py describes. */
static bool pack_with_form(message *self, const container *from, kiln_value *packed) {
  enum { FORM_ITEMS = LOST_BYTES + 1 };
  kiln_value *pairs = new_items(self, 3 * from->count + 2 + FORM_ITEMS);
  if (!pairs) return false;
  kiln_value *form = pairs + 2 * from->count + 2;
  kiln_value *listed = form + FORM_ITEMS;
  for (size_t i = 0; i < from->count; i++) {
    pairs[2 * i] = key_of(from, i);
    pairs[2 * i + 1] = *item_of(from, i);
  }
  form[0] = as_text(from->kind, strlen(from->kind));
  for (loss lost = LOST_NONE; lost <= LOST_BYTES; lost++) {
    form[lost] = (kiln_value){.type = KILN_LIST, .items = listed};
    for (size_t i = 0; i < from->count; i++)
      if (loss_at(from, i) == lost) listed[form[lost].size++] = key_of(from, i);
    listed += form[lost].size;
  }
  pairs[2 * from->count] = as_text(FORM, sizeof FORM - 1);
  pairs[2 * from->count + 1] = (kiln_value){KILN_LIST, FORM_ITEMS, .items = form};
  *packed = (kiln_value){KILN_TABLE, from->count + 1, .items = pairs};
  return true;
}

/* Calls a method that either raises an error or returns. */
static bool passes(message *self, const char *method, PyObject *object) {
  PyObject *result = PyObject_CallMethod((PyObject *)self, method, "(O)", object);
  Py_XDECREF(result);
  return result != NULL;
}

/* Lua would end a list of sizes at a None. */
static bool check_sizes(const kiln_value *key, const kiln_value *item) {
  bool is_sizes =
      is_text(key, "shape", strlen("shape")) || is_text(key, "strides", strlen("strides"));
  for (size_t i = 0; is_sizes && item->type == KILN_LIST && i < item->size; i++) {
    if (item->items[i].type != KILN_NIL) continue;
    PyErr_Format(PyExc_TypeError, "'%s' cannot hold None: give each dimension a size or a name",
                 key->text);
    return false;
  }
  return true;
}

static bool pack_items(message *self, container *from, kiln_value *packed, bool has_forms,
                       int depth) {
  if (depth >= DEPTH_MAX) {
    PyErr_Format(PyExc_ValueError, "a value holds itself, or is more than %d deep", DEPTH_MAX);
    return false;
  }
  from->count = (size_t)PyTuple_Size(from->objects);
  from->items = new_items(self, from->keys ? 2 * from->count : from->count);
  if (!from->items) return false;
  for (size_t i = 0; from->keys && i < from->count; i++) {
    PyObject *key = PyList_GetItem(from->keys, (Py_ssize_t)i);
    if (!PyUnicode_CheckExact(key) && !passes(self, "_check_key", key)) return false;
    if (!pack(self, key, &from->items[2 * i], false, depth + 1)) return false;
    if (is_text(&from->items[2 * i], MARK, sizeof MARK - 1)) has_forms = false;
  }
  for (size_t i = 0; i < from->count; i++) {
    kiln_value *item = item_of(from, i);
    if (!pack(self, PyTuple_GetItem(from->objects, (Py_ssize_t)i), item, has_forms, depth + 1))
      return false;
    if (from->keys && !check_sizes(item - 1, item)) return false;
  }
  if (has_forms && needs_form(from)) return pack_with_form(self, from, packed);
  *packed = (kiln_value){from->keys ? KILN_TABLE : KILN_LIST, from->count, .items = from->items};
  return true;
}

static bool pack_sequence(message *self, PyObject *sequence, kiln_value *packed, bool has_forms,
                          int depth) {
  container from = {PyTuple_Check(sequence) ? "tuple" : "list",
                    .objects = PySequence_Tuple(sequence)};
  bool ok = from.objects && pack_items(self, &from, packed, has_forms, depth);
  Py_XDECREF(from.objects);
  return ok;
}

/* The copy is so that the keys and the items agree, whatever another thread does. */
static bool pack_dict(message *self, PyObject *dict, kiln_value *packed, bool has_forms,
                      int depth) {
  PyObject *copy = PyDict_Copy(dict);
  container from = {"dict", .keys = copy ? PyDict_Keys(copy) : NULL};
  PyObject *items = from.keys ? PyDict_Values(copy) : NULL;
  from.objects = items ? PyList_AsTuple(items) : NULL;
  bool ok = from.objects && pack_items(self, &from, packed, has_forms, depth);
  Py_XDECREF(from.objects);
  Py_XDECREF(items);
  Py_XDECREF(from.keys);
  Py_XDECREF(copy);
  return ok;
}

static bool pack_replacement(message *self, PyObject *object, kiln_value *packed, bool has_forms,
                             int depth) {
  static PyObject *name;
  if (!name) name = PyUnicode_InternFromString("_replace");
  PyObject *other = name ? PyObject_CallMethodObjArgs((PyObject *)self, name, object, NULL) : NULL;
  bool ok = other && pack(self, other, packed, has_forms, depth);
  Py_XDECREF(other);
  return ok;
}

/* `depth` is how many containers are around the object. */
static bool pack(message *self, PyObject *object, kiln_value *packed, bool has_forms, int depth) {
  if (PyUnicode_Check(object)) return pack_string(self, object, packed);
  if (PyLong_Check(object) && pack_integer(object, packed)) return true;
  if (PyDict_Check(object)) return pack_dict(self, object, packed, has_forms, depth);
  if (PyList_Check(object) || PyTuple_Check(object))
    return pack_sequence(self, object, packed, has_forms, depth);
  if (PyBytes_Check(object)) return pack_bytes(self, object, packed);
  if (object == Py_None) {
    *packed = (kiln_value){.type = KILN_NIL};
    return true;
  }
  if (PyFloat_Check(object)) {
    *packed = (kiln_value){.type = KILN_NUMBER, .number = PyFloat_AsDouble(object)};
    return true;
  }
  if (!PyObject_TypeCheck(object, kiln__value_type))
    return pack_replacement(self, object, packed, has_forms, depth);
  *packed = ((kiln__value_object *)object)->value;
  return PyList_Append(self->kept, object) == 0;
}

/* The types *********************************************************************************** */

/* A failure leaves the message as it was, so that something else can be added. */
static bool add_values(message *self, PyObject *objects) {
  static PyObject *name;
  if (!name) name = PyUnicode_InternFromString("_has_forms");
  if (!self->kept) self->kept = PyList_New(0);
  PyObject *has_forms = name && self->kept ? PyObject_GetAttr((PyObject *)self, name) : NULL;
  Py_XDECREF(has_forms); /* Only its identity is used. */
  size_t count = (size_t)PyTuple_Size(objects);
  kiln_value *values = has_forms ? new_items(self, self->count + count) : NULL;
  if (!values) return false;
  size_t earlier = self->count;
  if (earlier) memcpy(values, self->values, earlier * sizeof *values);
  for (size_t i = 0; i < count; i++) {
    PyObject *object = PyTuple_GetItem(objects, (Py_ssize_t)i);
    if (!pack(self, object, &values[earlier + i], has_forms == Py_True, 0)) return false;
  }
  self->values = values;
  self->count = earlier + count;
  return true;
}

static int init_message(PyObject *self, PyObject *objects, PyObject *named) {
  (void)named;
  return add_values((message *)self, objects) ? 0 : -1;
}

static PyObject *add(PyObject *self, PyObject *objects) {
  return add_values((message *)self, objects) ? Py_NewRef(Py_None) : NULL;
}

/* A job may keep an exception, whose traceback has a message that keeps the job. */
static int traverse_message(PyObject *self, visitproc visit, void *arg) {
  Py_VISIT((PyObject *)Py_TYPE(self));
  Py_VISIT(((message *)self)->kept);
  return 0;
}

static void free_message(PyObject *object) {
  message *self = (message *)object;
  PyObject_GC_UnTrack(object);
  for (block *each = self->blocks, *next; each; each = next) {
    next = each->next;
    PyMem_Free(each);
  }
  Py_XDECREF(self->kept);
  kiln__free_object(object);
}

void kiln__free_object(PyObject *object) {
  PyTypeObject *type = Py_TYPE(object);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
  Py_DECREF((PyObject *)type);
}

static int init_value(PyObject *self, PyObject *given, PyObject *named) {
  unsigned long long integer, pointer;
  Py_ssize_t size;
  double number;
  int type;
  (void)named;
  if (!PyArg_ParseTuple(given, "inKdK", &type, &size, &integer, &number, &pointer)) return -1;
  kiln_value *value = &((kiln__value_object *)self)->value;
  *value = (kiln_value){(kiln_type)type, (size_t)size, (int64_t)integer, number, {NULL}};
  memcpy((void *)&value->pointer, &pointer, sizeof value->pointer);
  return 0;
}

bool kiln__add_message_types(PyObject *module) {
  enum { FLAGS = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE };
  static PyMethodDef methods[] = {{"add", add, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
  static PyType_Slot value_slots[] = {{Py_tp_init, (void *)init_value}, {0, NULL}};
  static PyType_Slot message_slots[] = {{Py_tp_init, (void *)init_message},
                                        {Py_tp_dealloc, (void *)free_message},
                                        {Py_tp_traverse, (void *)traverse_message},
                                        {Py_tp_methods, methods},
                                        {0, NULL}};
  static PyType_Spec value = {"kiln._calls.Value", sizeof(kiln__value_object), 0, FLAGS,
                              value_slots};
  static PyType_Spec whole = {"kiln._calls.Message", sizeof(message), 0, FLAGS | Py_TPFLAGS_HAVE_GC,
                              message_slots};
  kiln__value_type = (PyTypeObject *)PyType_FromSpec(&value);
  if (!kiln__value_type || PyModule_AddType(module, kiln__value_type) < 0) return false;
  kiln__message_type = (PyTypeObject *)PyType_FromSpec(&whole);
  return kiln__message_type && PyModule_AddType(module, kiln__message_type) == 0;
}

/* Reading ************************************************************************************* */

static PyObject *to_list(const kiln_value *list, PyObject *revive) {
  PyObject *made = PyList_New((Py_ssize_t)list->size);
  for (size_t i = 0; made && i < list->size; i++) {
    PyObject *item = kiln__to_python(&list->items[i], revive);
    if (!item || PyList_SetItem(made, (Py_ssize_t)i, item) < 0) Py_CLEAR(made);
  }
  return made;
}

static PyObject *to_dict(const kiln_value *table, PyObject *revive) {
  PyObject *made = PyDict_New();
  bool is_marked = false;
  for (const kiln_value *pair = table->items; made && pair < table->items + 2 * table->size;
       pair += 2) {
    PyObject *key = kiln__to_python(pair, revive);
    PyObject *item = key ? kiln__to_python(pair + 1, revive) : NULL;
    if (!item || PyDict_SetItem(made, key, item) < 0) Py_CLEAR(made);
    Py_XDECREF(item);
    Py_XDECREF(key);
    is_marked |= pair->type == KILN_TEXT && pair->size && pair->text[0] == '\0';
  }
  if (!made || !is_marked || revive == Py_None) return made;
  PyObject *revived = PyObject_CallFunctionObjArgs(revive, made, NULL);
  Py_DECREF(made);
  return revived;
}

PyObject *kiln__to_python(const kiln_value *value, PyObject *revive) {
  switch (value->type) {
  case KILN_BOOLEAN:
    return PyBool_FromLong(value->integer != 0);
  case KILN_INTEGER:
    return PyLong_FromLongLong(value->integer);
  case KILN_UNSIGNED:
    return PyLong_FromUnsignedLongLong((uint64_t)value->integer);
  case KILN_NUMBER:
    return PyFloat_FromDouble(value->number);
  case KILN_TEXT:
    return PyUnicode_DecodeUTF8(value->text, (Py_ssize_t)value->size, ANY_BYTES);
  case KILN_POINTER:
    return PyLong_FromVoidPtr(value->pointer);
  case KILN_LIST:
    return to_list(value, revive);
  case KILN_TABLE:
    return to_dict(value, revive);
  default:
    return Py_NewRef(Py_None);
  }
}

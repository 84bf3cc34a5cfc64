/* Checks Python's values against a function's parameters, and makes words of them. */
#pragma once

#include "frames.h"
#include "views.h"

/* A number; or at a depth of 1 a pointer to numbers, and at 2 a pointer to such pointers. What
 * is pointed to has no bits if it may be anything. */
typedef struct {
  const char *label; /* such as "argument 1 of add (int)" */
  int depth, code, bits, is_const;
  int word; /* its place in a frame */
} kiln__parameter;

/* What a call has borrowed: a loan for each tensor, and a block for each list of them. */
typedef struct {
  int loan_count, list_count;
  kiln__loan loans[KILN__PARAMETERS_MAX];
  struct kiln__list *lists[KILN__PARAMETERS_MAX];
} kiln__debts;

bool kiln__convert(const kiln__parameter *parameter, PyObject *value, kiln__word *word,
                   kiln__debts *debts);
void kiln__settle(kiln__debts *debts);

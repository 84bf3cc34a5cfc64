/* Shows the user what the steps left in a scratch folder, which is about to be removed. It lists
 * the files for an error's message, and copies the folder for the setting keep_scratch. */
#pragma once

#include "base/files.h"
#include "base/wire.h"

/* Puts in `text` the names of the files below `folder`, or "nothing". It leaves out links, and the
 * files in the list `staged`. A long list is cut short, with a count of the rest. */
char *kiln__list_written(kiln__path text, const char *folder, kiln__reader staged);
/* Replaces what is in the folder `to` by copies of the work folder and the steps' HOME, as far as
 * it can. Links stay links, since they may lead to the user's whole project. */
void kiln__copy_scratch(const char *work, const char *home, const char *to);

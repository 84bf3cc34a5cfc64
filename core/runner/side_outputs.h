/* Side outputs are the files that a plan's steps write besides its outputs, as when a user's flag
 * asks for a report. This module packs them into one file, which becomes the entry's last output.
 * So they are verified, shared and bundled as any output is. The host unpacks that file for each
 * request, in lua/kiln/engine/side_outputs.lua.
 *
 *   side    = watched [file...] [sought...] [stray...]
 *   watched = "watched" | ""        without tracing, only the files in the view are known
 *   file    = [path how content]
 *   how     = "a" if it is appended, "x" if it is executable, "i" if it was written in place, and
 *             "p" if it was probed for before it was written
 *   sought  = a path that was not found, and whose content would have mattered
 *   stray   = a path that could not be written, because its folder was absent
 *
 * These are wire items (base/wire.h), and brackets mark a list. A path in the view
 * (deps/side_uses.h) is relative to the work folder, and only a file's path can be absolute. */
#pragma once

#include "deps/recorder.h"
#include "runner/messages.h"

#define KILN__SIDE_OUTPUTS "kiln-side"

/* Makes the folder `work` the top of the view that `uses` watches, and then sets `work` to the
 * view's bottom. */
bool kiln__make_view(kiln__side_uses *uses, kiln__path work);

/* Steps that have run in a view. */
typedef struct {
  const kiln__job *job;
  kiln__recorder *recorder; /* Its `side` is set. */
  const char *work;
  kiln__reader staged; /* the list of staged files */
  bool traced;
} kiln__side_run;

/* Appends a run's side outputs to `side`, or nothing if there is nothing to tell. On failure,
 * `culprit` is what could not be read. */
bool kiln__pack_side_outputs(kiln__side_run run, kiln__buffer *side, kiln__path culprit);

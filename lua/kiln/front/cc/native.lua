-- Declares the types of what core/cli/cc/native.c gives to kiln-cc. That module exists only in the
-- kiln-cc-lua program. If neither `restore`, `run` nor `fail` has given the command a status by the
-- time that Lua returns, the program runs the command bare.

--- Says how to run a command. It is sent as named fields.
---@class kiln.RunSpec
---@field argv string[]
---@field env string[] each variable as NAME=value
---@field folder string the real path of the current folder
---@field temporary string the command's folder for temporary files
---@field search_path string the command's PATH
---@field free_descriptors integer[] inherited descriptors whose use changes no result
---@field noise string[] patterns of paths whose use changes no result
---@field source_suffixes string[] see kiln.engine.time_macros
---@field zone_paths string[] likewise
---@field checkout? string see core/deps/checkout.h
---@field holds_output? boolean whether its output and status are kept from the caller

--- What came of running a command.
---@class kiln.Run
---@field has_run boolean whether it ran to its end; otherwise it is yet to be run bare
---@field has_succeeded boolean
---@field has_printed boolean
---@field has_listed_temporary boolean whether it read the names in the temporary folder
---@field seconds number
---@field uncacheable_reason? string
---@field programs string[] the real path of each program, script and interpreter that was run
---@field libraries string[] the names that a dynamic loader sought
---@field reads string[] the real path of each file that was read or run
---@field writes string[] the absolute path of each file that was left
---@field native kiln.NativeRun

--- Says how to store a run. It is sent as named fields.
---@class kiln.EntrySpec
---@field key string
---@field backend string
---@field name string
---@field inherited_manifests string[] the ids of more manifests that must be valid
---@field ignores_old_outputs boolean see core/deps/in_place.h

---@class kiln.NativeRun
---@field publish fun(self: kiln.NativeRun, entry_spec: string): string?, string
---Returns the entry's record, or nil and why the result is uncacheable.
---@field finish fun(self: kiln.NativeRun)
---Lets the caller go on, and waits for whatever the command left running.

---@class kiln.NativeCc
---@field umask fun(): integer
---@field streams fun(): boolean, integer, integer, integer
---Returns whether standard output and error are one file, and then the width of each standard
---stream's terminal, which is -1 if it has none.
---@field has_prefixes fun(store: kiln.Store, folder: string): boolean
---@field remember_prefixes fun(store: kiln.Store, folder: string, prefixes: string, paths: string)
---These two are described in core/cc/prefixes.h. The lists are encoded.
---@field find fun(store: kiln.Store, key: string, search_path: string): string?
---Returns the record of the key's valid entry.
---@field restore fun(store: kiln.Store, record: string, folder: string): number?
---Restores an entry's files, output and status, and returns the seconds that its command took. It
---returns nothing if the command must be run.
---@field start_proxy fun(): boolean
---Forks, and returns true in the child. In the parent it returns once the child has done. The child
---must start no process but the command. See core/cc/proxy.h.
---@field wait_for_slot fun(store: kiln.Store, jobs: integer, key: string): boolean
---Takes a slot and a build lock for the rest of the process, and says whether it had to wait.
---@field run fun(store: kiln.Store, run_spec: string): kiln.Run
---@field fail fun() Gives the command the status 1, without running it.

---@type kiln.NativeCc
return package.preload["kiln.native.cc"]()

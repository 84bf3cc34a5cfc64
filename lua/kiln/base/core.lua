-- Loads the C core from the tree that this file is installed in, and declares the core's types.
-- Keys and digests are 16 raw bytes here. A list that the core returns is encoded, and `decode`
-- turns it into a table. A function that can fail returns nil and the reason.

--- An entry is what came of running a plan once. The index stores it as a string, its record.
---@class kiln.Entry
---@field key string
---@field variant string tells the entries under one key apart
---@field digest string the hash of `outputs`
---@field folder string where its outputs are
---@field status "built"|"refused"|"failed"|"missing"|"killed"|"timed out"
---"refused" is a step's own failure, such as a compile error, and is the only kind that is cached.
---@field dependency_source "none"|"declared"|"watched" "none" means that it is not kept
---@field outputs string encoded {name, digest} pairs
---@field step integer the step that failed, or 0
---@field reason string why it failed, or why it is not kept
---@field log string
---@field backend string
---@field name string
---@field bytes number
---@field seconds number how long it took to build
---@field created number in seconds since 1970
---@field is_suspect boolean whether the first release may have kept it wrongly
---@field fingerprint? string what its plan's check gave, if it was built without tracing

--- A pin protects a key's entries from eviction, until it is released or collected.
---@class kiln.Pin
---@field release fun(self: kiln.Pin)

---@class kiln.Query
---@field key string
---@field search_path string the PATH that the steps would get
---@field takes_declared boolean whether an entry with only declared dependencies may be a hit

---@class kiln.Store
---@field pin fun(self: kiln.Store, key: string): kiln.Pin
---@field may_have fun(self: kiln.Store, key: string): boolean Is false if the key has no entries.
---@field lookup fun(self: kiln.Store, queries: kiln.Query[]): table<integer, string>
---Returns the record of each cache hit, at its query's position. See core/deps/lookup.h.
---@field records fun(self: kiln.Store, key?: string, tombstones?: boolean): string
---Returns the encoded records under a key or the start of one, valid or not.
---@field neighbours fun(self: kiln.Store, ...): string
---Takes a backend, name, time and limit, and returns encoded keys. See core/store/timeline.h.
---@field describe fun(self: kiln.Store, record: string): kiln.Entry
---@field peek fun(self: kiln.Store, record: string): string?, string, string, number, string?
---Returns a built entry's key and digest in hexadecimal, log, seconds and first output's path.
---@field dependencies fun(self: kiln.Store, record: string, path?: string, all?: boolean): string
---Returns encoded {path, kind, value} lists. Given a PATH, it returns only the stale ones. With
---`all`, it includes queries such as whether a path may be written.
---@field verify fun(self: kiln.Store, record: string): boolean
---Hashes an entry's outputs, and invalidates the entry if they are damaged.
---@field is_whole fun(self: kiln.Store, record: string): boolean
---Says whether an entry has its outputs and its manifests.
---@field last_used fun(self: kiln.Store, record: string): number
---@field touch fun(self: kiln.Store, record: string) Marks an entry as used now.
---@field forget fun(self: kiln.Store, record: string) Deletes an entry.
---@field keep fun(self: kiln.Store, key: string, ...): boolean Is for kiln.store.blobs.
---@field summary fun(self: kiln.Store, key: string): string?
---Returns what kiln.explain remembered of a key's plan.
---@field get fun(self: kiln.Store, name: string): string?
---@field put fun(self: kiln.Store, name: string, value: string): boolean
---@field digest fun(self: kiln.Store, path: string): string?
---Returns a file's digest through the digest cache. It does not follow a link.
---@field pack fun(self: kiln.Store, record: string): string?
---Returns an entry and its outputs as a result archive. See core/store/archive.h.
---@field unpack fun(self: kiln.Store, key: string, archive: string): boolean, boolean
---Stores a result archive. It returns whether that worked, and whether the archive is malformed.
---@field export_manifests fun(self: kiln.Store, record: string): string?
---Returns an entry's manifests, encoded, in the form that other machines can use.
---@field admit_manifest fun(self: kiln.Store, manifest: string, search_path: string): boolean
---Stores another machine's manifest if it is valid here, and says whether it is.
---@field clear_snapshot fun(self: kiln.Store) Makes `admit_manifest` examine files afresh.
---@field keep_within fun(self: kiln.Store, bytes: number, entries: number)
---Evicts entries if the store is over these limits.
---@field prune fun(self: kiln.Store, bytes: number, entries: number): boolean
---@field totals fun(self: kiln.Store): number, number Returns the bytes and the number of entries.
---@field repair fun(self: kiln.Store)
---@field repairs fun(self: kiln.Store): integer Counts the damage that this process has met.
---@field is_private fun(self: kiln.Store): boolean Says whether no group shares the store.
---@field set_fallback fun(self: kiln.Store, folder: string) See core/store/digests.h.
---@field scratch fun(self: kiln.Store, at_exit?: boolean): string?, string
---Returns a folder that is removed when the store is closed, or its process is found dead. With
---`at_exit`, it is also removed when the process exits without closing the store.
---@field append fun(self: kiln.Store, kind: string, name: string, text: string, ...): any, string
---This and the next two are described in core/store/log.h.
---@field replace_log fun(self: kiln.Store, kind: string, name: string, ...: string): any
---@field settle_logs fun(self: kiln.Store)
---@field survey_logs fun(self: kiln.Store, kind: string): string
---Returns the encoded name, size and modification time of each log of a kind.

---@class kiln.Runner
---@field send fun(self: kiln.Runner, message: string): boolean
---@field receive fun(self: kiln.Runner, seconds: number): string?, boolean message, lost
---@field stop fun(self: kiln.Runner)
---@field descriptor fun(self: kiln.Runner): integer

---@class kiln.Handle
---@field symbol fun(self: kiln.Handle, name: string): lightuserdata?
---@field reaches fun(self: kiln.Handle, name: string): boolean
---@field mentions fun(self: kiln.Handle, name: string): boolean
---@field pin fun(self: kiln.Handle, name: string)
---@field adopt_openmp fun(self: kiln.Handle): boolean
---@field close fun(self: kiln.Handle)

--- A read-only file in memory, at /proc/self/fd/DESCRIPTOR until it is closed or collected.
---@class kiln.Memfd
---@field descriptor fun(self: kiln.Memfd): integer
---@field close fun(self: kiln.Memfd)

---@class kiln.Core
---@field version string
---@field prefix string where kiln is installed
---@field helper string
---@field encode fun(items: table): string
---@field decode fun(encoded: string): table
---@field encode_message fun(items: table): string Like `encode`, but it also takes booleans, and
---tables whose field `wire` is "nil", "integer", "map" or "extension". See core/lua/codec.c.
---@field decode_message fun(encoded: string, revive: function): ... Returns each item. `revive`
---gets the name and items of each extension, and "integer" and the bytes of a large integer.
---@field flatten fun(value: any): any[], boolean, any Nested lists as one, without nil and false;
---whether its items are all strings without NULs; and any key that it left out, as being no index.
---@field hash fun(bytes: string): string
---@field digest fun(...: any): string The hash of their encoding.
---@field hex fun(digest: string): string
---@field now fun(): number
---@field time fun(): number seconds since 1970
---@field sleep fun(seconds: number)
---@field wait_readable fun(descriptors: integer[], seconds: number)
---Waits until one is readable, the time is up or a signal comes.
---@field pid fun(): integer
---@field as_utf8 fun(bytes: string): string with U+FFFD for each byte that is not
---@field make_parents fun(path: string): boolean?, string
---@field make_private_file fun(path: string): boolean?, string an empty one, in place of any
---@field make_executable fun(path: string): boolean?, string
---@field descriptor_limit fun(): integer how many descriptors the process may have open
---@field user fun(): integer
---@field cores fun(): integer
---@field is_terminal fun(descriptor: integer): boolean
---@field cwd fun(): string?, string
---@field environment fun(): string each variable, ended by a NUL
---@field real_path fun(path: string): string?, string
---@field temporary_folder fun(prefix: string): string?, string
---@field stat_hash fun(path: string, will_read?: boolean): string?
---Returns a hash that any change to a file will change, or nil if timestamps cannot promise that.
---@field cpu_leaf fun(leaf: integer, subleaf: integer): integer, integer, integer, integer
---The words that CPUID or getauxval gives.
---@field cpu_state fun(): integer XCR0, or 0
---@field kind fun(path: string): ("file"|"program"|"folder"|"special")?, string
---@field is_on_network fun(path: string): boolean
---@field list fun(folder: string): string?, string
---@field copy fun(from: string, to: string): boolean?, string
---@field remove fun(path: string): boolean?, string
---@field allocate fun(bytes: number, alignment: integer): userdata?, lightuserdata
---Allocates zeroed memory. Returns an object that frees it when collected, and its address.
---@field sealed_memfd fun(name: string, content: string): kiln.Memfd?, string, integer
---Makes a memfd that nothing can change, or returns nil, the reason and errno. The name is only a
---label in /proc, of at most 249 bytes.
---@field open_store fun(folder: string, helper: string, nested: boolean): kiln.Store?, string, any
---The store, its root and whether it is writable; or nil, the reason and errno.
---@field open_pack fun(path: string): { load: fun(self: any, module: string): function? }
---@field output_matches fun(path: string, digest: string): boolean
---@field start_runner fun(program: string, ...: string): kiln.Runner?, string
---@field fork_for_steps fun(): string[]
---Serves as a warm worker. It returns only in the fork for a step, with the step's arguments.
---@field exit_step fun(status: integer) Flushes the streams and ends that fork.
---@field open_library fun(path: string, may_have_changed: boolean): kiln.Handle?, any, string
---The handle and whether it stands alone; or nil, a problem, and its subject. The problem is
---"unloadable", "outdated", "shadowed" or "shared".
---@field is_library_loaded fun(path: string): boolean
---Whether the dynamic loader has a library by this name, whichever file is there now.
---@field replace_needed fun(elf: string, from: string, to: string): string?
---Returns a copy of an ELF file that needs the library `to` in place of `from`, or nil if that
---cannot be done. See core/loader/needed.h.
---@field set_alarm fun(seconds: number) Ends the process with SIGALRM after so long. 0 cancels.
---@field disable_core_dumps fun()
---@field discard_stdout fun()
---@field map_read_only fun(path: string, size: integer): lightuserdata?, string
---Maps the start of a file for the life of the process.

local prefix = debug.getinfo(1, "S").source:match "^@(.*)share/lua/5%.1/kiln/base/core%.lua$"
assert(prefix, "kiln must be loaded from a built tree: put build/share/lua/5.1/?.lua on LUA_PATH")
assert(jit, "kiln needs LuaJIT")

local open = package.preload["kiln.native"] -- An embedded engine has the core linked in.
  or assert(package.loadlib(prefix .. "lib/kiln/core.so", "luaopen_kiln_core"))
local core = open() ---@type kiln.Core
core.prefix = assert(core.real_path(prefix .. "."))
core.helper = core.prefix .. "/libexec/kiln/kiln-runner"
return core

-- Loads the C core from the tree that this file is installed in, and declares its types.
-- Digests and keys are 16 raw bytes here. Lists that the core returns are encoded; see `decode`.

---@class kiln.Entry
---@field key string
---@field variant string
---@field digest string
---@field folder string
---@field verdict "built"|"refused"|"failed"|"missing"|"killed"|"timed out"
---@field basis "none"|"declared"|"watched"
---@field outputs string encoded {name, digest} pairs
---@field step integer the one that failed, or 0
---@field reason string
---@field log string
---@field backend string
---@field name string
---@field bytes number
---@field seconds number
---@field created number seconds since 1970
---@field is_suspect boolean whether the first release may have kept it wrongly
---@field fingerprint? string what its plan's check gave, if it was built unwatched

---@class kiln.Hold
---@field release fun(self: kiln.Hold)

---@class kiln.Store
---@field hold fun(self: kiln.Store, key: string, can_wait?: boolean): kiln.Hold
---One that can wait takes effect with the next use of the index.
---@field records fun(self: kiln.Store, key?: string, retired?: boolean): string
---@field neighbours fun(self: kiln.Store, ...): string Takes backend, name, time and limit, and
---gives keys, as in core/store/timeline.h.
---@field is_whole fun(self: kiln.Store, record: string): boolean Its outputs, and its facts.
---@field listed fun(self: kiln.Store, key: string): boolean Whether the roster has it.
---@field look_again fun(self: kiln.Store) Forgets what `choose` has seen of the file system.
---@field choose fun(self: kiln.Store, key: string, path: string, declared: boolean): string?
---The record of an entry that stands.
---@field choose_each fun(self: kiln.Store, questions: any[]): table<integer, string>
---The same for each key, path and declared in a list.
---@field vigil fun(self: kiln.Store): string? Of what `choose` has seen.
---@field vigil_stands fun(self: kiln.Store, vigil: string): boolean
---@field set_fallback fun(self: kiln.Store, folder: string) See core/store/digests.h.
---@field describe fun(self: kiln.Store, record: string): kiln.Entry
---@field glance fun(self: kiln.Store, record: string): string?, string, string, number, string?
---All that a hit needs, if it was built: key and digest in hexadecimal, log, seconds, first path.
---@field last_used fun(self: kiln.Store, record: string): number
---@field facts fun(self: kiln.Store, record: string, path?: string, queries?: boolean): string
---Encoded {path, claim, value} triples; given a PATH, only those that no longer hold.
---@field is_private fun(self: kiln.Store): boolean Whether no group shares it.
---@field summary fun(self: kiln.Store, key: string): string?
---@field touch fun(self: kiln.Store, record: string)
---@field keep fun(self: kiln.Store, key: string, ...): boolean See kiln.texts.
---@field keep_within fun(self: kiln.Store, bytes: number, entries: number)
---@field pack fun(self: kiln.Store, record: string): string? A crate, as in core/store/archive.h.
---@field unpack fun(self: kiln.Store, key: string, crate: string): boolean, boolean ok, malformed
---@field export_facts fun(self: kiln.Store, record: string): string? Encoded sets.
---@field admit_facts fun(self: kiln.Store, set: string, path: string): boolean Whether it holds.
---@field forget fun(self: kiln.Store, record: string)
---@field verify fun(self: kiln.Store, record: string): boolean Reads its outputs.
---@field repair fun(self: kiln.Store)
---@field repairs fun(self: kiln.Store): integer
---@field prune fun(self: kiln.Store, bytes: number, entries: number): boolean
---@field totals fun(self: kiln.Store): number, number
---@field get fun(self: kiln.Store, name: string): string?
---@field put fun(self: kiln.Store, name: string, value: string): boolean
---@field append fun(self: kiln.Store, kind: string, name: string, text: string, ...): any, string
---@field replace_log fun(self: kiln.Store, kind: string, name: string, ...: string): any
---@field settle_logs fun(self: kiln.Store) These three are as in core/store/log.h.
---@field survey_logs fun(self: kiln.Store, kind: string): string Encoded names, sizes and mtimes.
---@field scratch fun(self: kiln.Store, at_exit?: boolean): string?, string
---A folder that goes when the store is closed or its process is found dead; or even at a bare exit.
---@field digest fun(self: kiln.Store, path: string): string? Of a file, but not of a link to one.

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
---@field flatten fun(value: any): any[], boolean, any Nested lists as one, without nil and false;
---whether its items are all strings without NULs; and any key that it left out, as being no index.
---@field hash fun(bytes: string): string
---@field digest fun(...: any): string The hash of their encoding.
---@field hex fun(digest: string): string
---@field now fun(): number
---@field time fun(): number seconds since 1970
---@field sleep fun(seconds: number)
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
---@field stamp fun(path: string, will_read?: boolean): string? Of a file, if a change will move it.
---@field cpu_leaf fun(leaf: integer, subleaf: integer): integer, integer, integer, integer
---The words that CPUID or getauxval gives.
---@field cpu_state fun(): integer XCR0, or 0
---@field kind fun(path: string): ("file"|"program"|"folder"|"special")?, string
---@field is_on_network fun(path: string): boolean
---@field list fun(folder: string): string?, string
---@field copy fun(from: string, to: string): boolean?, string
---@field remove fun(path: string): boolean?, string
---@field sealed_memfd fun(name: string, content: string): kiln.Memfd?, string, integer
---Makes a memfd that nothing can change, or returns nil, the reason and errno. The name is only a
---label in /proc, of at most 249 bytes.
---@field open_store fun(folder: string, helper: string, nested: boolean): kiln.Store?, string, any
---The store, its root and whether it is writable; or nil, the reason and errno.
---@field open_pack fun(path: string): { load: fun(self: any, module: string): function? }
---@field output_matches fun(path: string, digest: string): boolean
---@field start_runner fun(program: string, ...: string): kiln.Runner?, string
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

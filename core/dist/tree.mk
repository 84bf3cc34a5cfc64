# Turns the binaries that premake's makefiles compile into a whole kiln, laid out as an installation
# prefix. The Makefile that premake5.lua writes sets PREMAKE and PROJECTS, and includes this file.
#
#   make                     build/
#   make python              the Python package, in build/python
#   make test-trees          the C unit tests, build/sanitize and build/threads
#   make install PREFIX=DIR  a copy of build/
#   make clean

PREFIX ?= /usr/local
PYTHON ?= python3
export PREFIX DESTDIR

config := release
TREE := $(if $(filter release,$(config)),build,build/$(config))
ALL_TREES := build build/sanitize build/threads
PARTS := bin lib libexec include share
VERSION := $(shell sed -n 's/^.define KILN_VERSION "\(.*\)"/\1/p' core/include/kiln.h)

MAKEFLAGS += --no-builtin-rules --no-print-directory
.DELETE_ON_ERROR:
.PHONY: all runtime binaries python core-tests sanitize-tree threads-tree test-trees install clean

all: runtime

# Compiling. Every run asks premake's makefiles, which know when a binary is out of date.

binaries:
	@$(MAKE) -C build/make config=$(config) $(PROJECTS)

$(TREE)/bin/kiln: binaries
	@:

# Keeping premake's makefiles current. They list every source, and they do not notice a change of
# flags. The two files below record the sources and the flags, and are rewritten only on a change.
# When either changes, make runs premake and starts again.

Makefile: build/make/sources build/make/premake5.lua
	$(PREMAKE)

LINKED := $(foreach tree,$(ALL_TREES),$(addprefix $(tree)/,bin lib libexec tests make/lib))

# An object whose source is gone must go too: its depfile names the source, which would stop make.
# The binaries are then linked again, without that object.
build/make/sources: FORCE
	@mkdir -p build/make/obj
	@test -f $@ || touch $@
	@find core tests/core -name '*.c' -o -name '*.cpp' | LC_ALL=C sort >$@.new
	@for source in $$(LC_ALL=C comm -23 $@ $@.new); do \
	  for depfile in $$(grep -rlF --include='*.d' "$$source" build/make/obj); do \
	    rm -f "$$depfile" "$${depfile%.d}.o"; \
	  done; \
	  rm -rf $(LINKED); \
	done
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

build/make/premake5.lua: FORCE | build/make/sources
	@cmp -s premake5.lua $@ || { rm -rf build/make/obj $(LINKED) && cp premake5.lua $@; }

FORCE:

# The runtime: the binaries, the header, and the Lua modules both as text and as bytecode.

MODULES := $(TREE)/share/lua/5.1
PACK := $(TREE)/lib/kiln/modules.pack

runtime: binaries $(PACK) $(TREE)/include/kiln.h $(TREE)/lib/libkiln.so

# kiln.lua stands for all the modules. The folders are prerequisites too, because moving or deleting
# a file changes its folder's time.
$(MODULES)/kiln.lua: $(shell find lua plugins -name __pycache__ -prune -o ! -name '.*' -print)
	rm -rf $(MODULES)
	mkdir -p $(MODULES)
	cp -R lua/. $(MODULES)
	cp -R plugins $(MODULES)/kiln/plugins

$(PACK): $(MODULES)/kiln.lua core/dist/pack.lua
	@mkdir -p $(@D)
	(cd $(MODULES) && luajit "$$OLDPWD/core/dist/pack.lua" $$(find kiln.lua kiln -name '*.lua')) >$@

$(TREE)/include/kiln.h: core/include/kiln.h
	@mkdir -p $(@D)
	cp $< $@

$(TREE)/lib/libkiln.so: | binaries
	ln -sf libkiln.so.0 $@

# What pkg-config, CMake, man and the shells look for in a prefix.

BUILD_SYSTEM_FILES := $(patsubst core/dist/%,$(TREE)/%,$(shell find core/dist/lib -type f))
MAN_PAGE := $(TREE)/share/man/man1/kiln.1
BASH_COMPLETION := $(TREE)/share/bash-completion/completions/kiln
ZSH_COMPLETION := $(TREE)/share/zsh/site-functions/_kiln
FISH_COMPLETION := $(TREE)/share/fish/vendor_completions.d/kiln.fish
PRINTED_BY_KILN := $(MAN_PAGE) $(BASH_COMPLETION) $(ZSH_COMPLETION) $(FISH_COMPLETION)

all: $(BUILD_SYSTEM_FILES) $(PRINTED_BY_KILN)

$(BUILD_SYSTEM_FILES): $(TREE)/%: core/dist/% core/include/kiln.h
	@mkdir -p $(@D)
	sed 's/@VERSION@/$(VERSION)/' $< >$@

$(MAN_PAGE): ARGUMENTS := manual
$(BASH_COMPLETION): ARGUMENTS := completion bash
$(ZSH_COMPLETION): ARGUMENTS := completion zsh
$(FISH_COMPLETION): ARGUMENTS := completion fish
$(PRINTED_BY_KILN): $(TREE)/bin/kiln $(PACK) core/include/kiln.h
	@mkdir -p $(@D)
	$(TREE)/bin/kiln $(ARGUMENTS) >$@

# The Python package as a wheel holds it: its sources, its native module and a tree of its own.

PACKAGE := build/python/kiln
PACKAGE_TREE := $(addprefix build/,bin lib libexec share)
HOOKS := core/python/_kiln_hooks.py core/python/kiln_hooks.pth # These lie beside the package.
PYTHON_MODULE := build/make/lib/_calls.abi3.so
PYTHON_INCLUDE ?= $(shell '$(PYTHON)' -c 'import sysconfig; print(sysconfig.get_path("include"))')

# The package's inputs are known only once the tree is built, so a second make lists them.
python: all
	@$(MAKE) -C build/make config=release python-calls PYTHON_INCLUDE='$(PYTHON_INCLUDE)'
	@$(MAKE) $(PACKAGE)/py.typed

ifeq ($(MAKECMDGOALS),$(PACKAGE)/py.typed)
# py.typed is copied last, and stands for the whole package. A wheel cannot hold a symbolic link.
$(PACKAGE)/py.typed: $(PYTHON_MODULE) $(shell find core/python/kiln $(PACKAGE_TREE) -type d) \
  $(wildcard core/python/kiln/*.py* core/python/kiln/*.h) $(HOOKS) \
  $(shell find $(filter-out %/share,$(PACKAGE_TREE)) -type f)
	rm -rf $(PACKAGE)
	mkdir -p $(PACKAGE)/tree
	cp -R $(PACKAGE_TREE) $(PACKAGE)/tree
	rm $(PACKAGE)/tree/lib/libkiln.so
	cp core/python/kiln/*.py core/python/kiln/*.pyi core/python/kiln/*.h $(PYTHON_MODULE) $(PACKAGE)
	cp $(HOOKS) $(dir $(PACKAGE))
	cp core/python/kiln/py.typed $@
endif

# What the tests run.

test-trees: all core-tests sanitize-tree threads-tree

core-tests: binaries
	@$(MAKE) -C build/make config=$(config) core-tests

sanitize-tree:
	@$(MAKE) config=sanitize runtime core-tests

# Only the two libraries that a host loads are built with ThreadSanitizer.
threads-tree: all
	rm -rf $(addprefix build/threads/,$(PARTS))
	mkdir -p build/threads
	cp -R $(addprefix build/,$(PARTS)) build/threads
	rm build/threads/lib/libkiln.so.0 build/threads/lib/kiln/interpreter.so
	@$(MAKE) -C build/make config=threads libkiln interpreter

# Old files are unlinked and not overwritten, because a running program may have them mapped.
install: all
	mkdir -p "$$DESTDIR$$PREFIX"
	cp -R --remove-destination $(addprefix build/,$(PARTS)) "$$DESTDIR$$PREFIX"

clean:
	rm -rf build

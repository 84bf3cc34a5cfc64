-- Joins kiln's event loop to Neovim's, so that tasks and callbacks go on while the user edits. It
-- also keeps kiln from writing to standard error, which would spoil the screen.
local events = require "kiln.base.events"
local loop = require "kiln.async.loop"
local polling = require "kiln.async.polling"
local progress = require "kiln.async.progress"
local tasks = require "kiln.async.tasks"

local vim = rawget(_G, "vim")
local uv = vim.uv or vim.loop -- The name changed in Neovim 0.10.

local watcher ---@type any libuv's handle for kiln's descriptor

--- Most of the editor's API is forbidden in a callback of libuv's, so kiln runs in a scheduled one.
--- The descriptor stays readable until then, and so must not be watched.
local function on_readable()
  watcher:stop()
  vim.schedule(function()
    watcher:start("r", on_readable)
    polling.poll()
  end)
end

local function start_watching()
  if watcher then return end
  watcher = assert(uv.new_poll(polling.fd()))
  watcher:start("r", on_readable)
end

---@param callback kiln.DoneCallback
local function schedule_callback(callback, result, failure)
  vim.schedule(function()
    callback(result, failure)
  end)
end

---@param text string
local function notify(text)
  if vim.in_fast_event() then return vim.schedule_wrap(notify)(text) end
  vim.notify(text, vim.log.levels.WARN)
end

loop.on_work(start_watching)
tasks.deliver = schedule_callback
events.show_warning = notify
progress.disable()

-- uploads.lua starts the uploader by running this script, with the settings of its own process.
local settings = require("kiln.remote.settings").current()
if settings then
  require("kiln.remote.uploads").serve(require("kiln.store").for_misses(), settings)
end

-- The courier's script: kiln run main.lua FOLDER HOST
require("kiln.remote.helper").main(...)

-- The host starts the remote helper by running this script: kiln run main.lua FOLDER HOST_PID
require("kiln.remote.helper").main(...)

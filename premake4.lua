-- premake4 looks for this name. The build itself is in premake5.lua.
dofile "premake5.lua"

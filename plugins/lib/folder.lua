-- Where the built-in plugins are installed, with a closing slash. Workers and C sources are in it.
return (require("kiln").program:gsub("bin/kiln$", "share/lua/5.1/kiln/plugins/"))

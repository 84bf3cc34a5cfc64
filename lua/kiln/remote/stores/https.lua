-- libcurl speaks both schemes, so an https:// remote is the same store as an http:// one.
return require "kiln.remote.stores.http"
